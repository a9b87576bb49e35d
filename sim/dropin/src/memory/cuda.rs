//! GPU memory, through the CUDA driver that the program has loaded. Nothing here loads it.

use std::ffi::{CStr, c_int, c_uint, c_void};
use std::mem::transmute_copy;
use std::ptr;
use std::sync::OnceLock;

/// A context or a stream.
type Handle = usize;

macro_rules! driver {
    ($($field:ident = $symbol:literal ($($argument:ty),*);)*) => {
        struct Driver {
            $($field: unsafe extern "C" fn($($argument),*) -> c_int,)*
        }

        impl Driver {
            fn find() -> Option<Self> {
                // SAFETY: the signatures are those of `cuda.h`, and the library stays open.
                unsafe {
                    let flags = libc::RTLD_LAZY | libc::RTLD_NOLOAD;
                    let library = libc::dlopen(c"libcuda.so.1".as_ptr(), flags);
                    let symbol = |name: &CStr| {
                        let found = libc::dlsym(library.as_mut()?, name.as_ptr());
                        (!found.is_null()).then_some(found)
                    };
                    Some(Self { $($field: transmute_copy(&symbol($symbol)?),)* })
                }
            }
        }
    };
}

driver! {
    attributes = c"cuPointerGetAttributes" (c_uint, *const c_int, *const *mut u64, u64);
    retain_primary = c"cuDevicePrimaryCtxRetain" (*mut Handle, c_int);
    push = c"cuCtxPushCurrent_v2" (Handle);
    pop = c"cuCtxPopCurrent_v2" (*mut Handle);
    create_stream = c"cuStreamCreateWithPriority" (*mut Handle, c_uint, c_int);
    synchronize = c"cuStreamSynchronize" (Handle);
    upload = c"cuMemcpyHtoDAsync_v2" (u64, *const c_void, usize, Handle);
    download = c"cuMemcpyDtoHAsync_v2" (*mut c_void, u64, usize, Handle);
}

fn driver() -> Option<&'static Driver> {
    static DRIVER: OnceLock<Driver> = OnceLock::new();
    DRIVER.get().or_else(|| {
        let found = Driver::find()?;
        Some(DRIVER.get_or_init(|| found))
    })
}

/// What the driver knows of an address in GPU memory.
#[derive(Clone, Copy)]
pub struct Allocation {
    /// It is 0 for virtual memory.
    context: Handle,
    ordinal: c_int,
    pub buffer_id: u64,
    pub rdma_capable: bool,
}

impl Allocation {
    pub fn at(address: u64) -> Option<Self> {
        /// `CU_POINTER_ATTRIBUTE_`: `MEMORY_TYPE`, `CONTEXT`, `DEVICE_ORDINAL`, `BUFFER_ID` and
        /// `IS_GPU_DIRECT_RDMA_CAPABLE`.
        const NAMES: [c_int; 5] = [2, 1, 9, 7, 15];
        const DEVICE_MEMORY: u64 = 2;
        let mut values = [0; 5];
        let places = values.each_mut().map(ptr::from_mut);
        // SAFETY: each place is as wide as the widest attribute, and the machine is little-endian.
        let status = unsafe { (driver()?.attributes)(5, NAMES.as_ptr(), places.as_ptr(), address) };
        let [memory_type, context, ordinal, buffer_id, rdma_capable] = values;
        (status == 0 && memory_type == DEVICE_MEMORY).then_some(Self {
            context: context as Handle,
            ordinal: ordinal as c_int,
            buffer_id,
            rdma_capable: rdma_capable != 0,
        })
    }
}

/// The NIC's way into one context: a stream that waits for none of the program's.
#[derive(Clone, Copy)]
pub struct Engine {
    driver: &'static Driver,
    context: Handle,
    stream: Handle,
}

/// A `CUresult` other than success.
pub type Code = c_int;

fn check(status: c_int) -> Result<(), Code> {
    if status == 0 { Ok(()) } else { Err(status) }
}

/// The engines made so far. They last as long as the process.
#[derive(Default)]
pub struct Engines(Vec<((Handle, c_int), Engine)>);

impl Engines {
    /// Whether GPU memory has been registered.
    pub fn are_in_use(&self) -> bool {
        !self.0.is_empty()
    }

    pub fn of(&mut self, allocation: Allocation) -> Result<Engine, Code> {
        const NON_BLOCKING: c_uint = 1;
        /// The driver clamps it to the highest that there is.
        const PRIORITY: c_int = -100;
        let key = (allocation.context, allocation.ordinal);
        if let Some(&(_, engine)) = self.0.iter().find(|(known, _)| *known == key) {
            return Ok(engine);
        }
        let driver = driver().expect("the allocation came from it");
        let (mut context, mut stream) = (allocation.context, 0);
        // SAFETY: the pointers are to locals.
        unsafe {
            if context == 0 {
                check((driver.retain_primary)(&mut context, allocation.ordinal))?;
            }
            within(driver, context, || {
                check((driver.create_stream)(&mut stream, NON_BLOCKING, PRIORITY))
            })?;
        }
        let engine = Engine { driver, context, stream };
        self.0.push((key, engine));
        Ok(engine)
    }
}

fn within(
    driver: &Driver,
    context: Handle,
    calls: impl FnOnce() -> Result<(), Code>,
) -> Result<(), Code> {
    // SAFETY: the driver refuses a context that has ended.
    check(unsafe { (driver.push)(context) })?;
    let outcome = calls();
    // SAFETY: it undoes the push.
    unsafe { (driver.pop)(&mut 0) };
    outcome
}

impl Engine {
    fn finish(&self, copy: impl FnOnce() -> c_int) -> Result<(), Code> {
        within(self.driver, self.context, || {
            check(copy())?;
            // SAFETY: the stream is this context's.
            check(unsafe { (self.driver.synchronize)(self.stream) })
        })
    }

    pub fn upload(&self, to: u64, from: &[u8]) -> Result<(), Code> {
        let upload = self.driver.upload;
        // SAFETY: the slice outlives the copy, and the driver checks the GPU's range.
        self.finish(|| unsafe { upload(to, from.as_ptr().cast(), from.len(), self.stream) })
    }

    pub fn download(&self, to: &mut [u8], from: u64) -> Result<(), Code> {
        let download = self.driver.download;
        // SAFETY: as above.
        self.finish(|| unsafe { download(to.as_mut_ptr().cast(), from, to.len(), self.stream) })
    }
}
