//! C libraries that are loaded at run time.

/// Declares a table of a library's functions, and `load`, which fills it or gives the loader's
/// message. The library stays loaded for good, so the pointers never dangle.
macro_rules! functions {
    ($(#[$doc:meta])* $table:ident from $file:literal {
        $(fn $name:ident($($argument:ty),* $(,)?) $(-> $result:ty)?;)*
        $(optional fn $newer:ident($($newer_argument:ty),* $(,)?) -> $newer_result:ty;)*
    }) => {
        $(#[$doc])*
        #[allow(non_snake_case)]
        pub(crate) struct $table {
            $(pub(crate) $name: unsafe extern "C" fn($($argument),*) $(-> $result)?,)*
            $(pub(crate) $newer: Option<unsafe extern "C" fn($($newer_argument),*) -> $newer_result>,)*
        }

        impl $table {
            fn load() -> std::result::Result<Self, String> {
                use $crate::library::message;
                // SAFETY: the library's initialisers are sound, and the signatures are its header's.
                unsafe {
                    let library = libloading::Library::new($file).map_err(message)?;
                    let library = std::mem::ManuallyDrop::new(library);
                    Ok(Self {
                        $($name: *library.get(stringify!($name)).map_err(message)?,)*
                        $($newer: library.get(stringify!($newer)).ok().map(|symbol| *symbol),)*
                    })
                }
            }
        }
    };
}

pub(crate) use functions;

/// What `dlerror` said.
pub(crate) fn message(error: libloading::Error) -> String {
    std::error::Error::source(&error).map_or_else(|| error.to_string(), ToString::to_string)
}

/// The text in a C string buffer.
pub(crate) fn text(buffer: &[std::ffi::c_char]) -> String {
    let bytes = buffer.iter().map(|&c| c as u8).take_while(|&byte| byte != 0);
    String::from_utf8_lossy(&bytes.collect::<Vec<u8>>()).into_owned()
}
