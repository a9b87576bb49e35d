//! What a failed call into a device or the operating system returns.

use std::fmt;
use std::panic::Location;

/// The result of a raw call.
pub type Result<T, E = DeviceError> = std::result::Result<T, E>;

/// A failed call: which one, the device's code, the rank, and the caller's file and line.
#[derive(Clone, PartialEq, Eq)]
pub struct DeviceError(Box<Failure>);

#[derive(Clone, PartialEq, Eq)]
struct Failure {
    call: &'static str,
    cause: Cause,
    detail: Option<String>,
    rank: Option<u32>,
    site: &'static Location<'static>,
}

impl DeviceError {
    /// A failure of `call`, named as in the C library, at the caller's file and line.
    #[cold]
    #[track_caller]
    pub fn new(call: &'static str, cause: impl Into<Cause>) -> Self {
        Self(Box::new(Failure {
            call,
            cause: cause.into(),
            detail: None,
            rank: None,
            site: Location::caller(),
        }))
    }

    /// Adds what the backend knows beyond the code.
    #[must_use]
    pub fn with_detail(mut self, detail: impl Into<String>) -> Self {
        self.0.detail = Some(detail.into());
        self
    }

    /// Names the rank that made the call.
    #[must_use]
    pub fn on_rank(mut self, rank: u32) -> Self {
        self.0.rank = Some(rank);
        self
    }

    /// Replaces the file and line.
    #[must_use]
    pub fn at(mut self, site: &'static Location<'static>) -> Self {
        self.0.site = site;
        self
    }

    /// The C function that failed.
    pub fn call(&self) -> &'static str {
        self.0.call
    }

    /// The device's code.
    pub fn cause(&self) -> Cause {
        self.0.cause
    }

    /// What the backend knows beyond the code.
    pub fn detail(&self) -> Option<&str> {
        self.0.detail.as_deref()
    }

    /// The rank that made the call, where the process has one.
    pub fn rank(&self) -> Option<u32> {
        self.0.rank
    }

    /// The caller's file and line.
    pub fn site(&self) -> &'static Location<'static> {
        self.0.site
    }

    /// Whether the call failed with this code: `error.is(Errno::ENOMEM)`.
    pub fn is(&self, cause: impl Into<Cause>) -> bool {
        self.0.cause == cause.into()
    }
}

impl fmt::Display for DeviceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} failed: {}", self.call(), self.cause())?;
        if let Some(detail) = self.detail() {
            write!(f, ": {detail}")?;
        }
        match self.rank() {
            Some(rank) => write!(f, " (rank {rank}, {})", self.site()),
            None => write!(f, " ({})", self.site()),
        }
    }
}

impl fmt::Debug for DeviceError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl std::error::Error for DeviceError {}

/// Why a call failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Cause {
    /// The CUDA driver's result.
    #[error(transparent)]
    Cuda(#[from] CudaCode),
    /// An error number from libibverbs or the kernel.
    #[error(transparent)]
    Os(#[from] Errno),
    /// The call could not be made at all.
    #[error(transparent)]
    Missing(#[from] Missing),
}

/// Software that a machine or a build lacks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Missing {
    /// `libcuda.so.1` did not load.
    #[error("the NVIDIA driver's library, libcuda.so.1, cannot be loaded")]
    CudaLibrary,
    /// `libibverbs.so.1` did not load.
    #[error("libibverbs.so.1 cannot be loaded")]
    VerbsLibrary,
    /// The program was built without the NIC half of the hardware backend.
    #[error("this program was built without the `rdma` feature")]
    RdmaFeature,
}

macro_rules! codes {
    ($(#[$doc:meta])* $type:ident, $prefix:literal: $($name:ident = $value:literal),* $(,)?) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash)]
        pub struct $type(pub i32);

        #[allow(missing_docs)]
        impl $type {
            $(pub const $name: Self = Self($value);)*
        }

        impl fmt::Debug for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                match self.0 {
                    $($value => f.write_str(concat!($prefix, stringify!($name))),)*
                    other => write!(f, "{} {other}", stringify!($type)),
                }
            }
        }

        impl std::error::Error for $type {}
    };
}

codes! {
    /// A `CUresult`.
    CudaCode, "CUDA_ERROR_":
    INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NOT_INITIALIZED = 3, DEINITIALIZED = 4, STUB_LIBRARY = 34,
    DEVICE_UNAVAILABLE = 46, NO_DEVICE = 100, INVALID_DEVICE = 101, INVALID_CONTEXT = 201,
    MAP_FAILED = 205, ALREADY_MAPPED = 208, NOT_MAPPED = 211, ECC_UNCORRECTABLE = 214,
    PEER_ACCESS_UNSUPPORTED = 217, INVALID_PTX = 218, UNSUPPORTED_PTX_VERSION = 222,
    OPERATING_SYSTEM = 304, INVALID_HANDLE = 400, NOT_FOUND = 500, NOT_READY = 600,
    ILLEGAL_ADDRESS = 700, LAUNCH_TIMEOUT = 702, HOST_MEMORY_ALREADY_REGISTERED = 712,
    HOST_MEMORY_NOT_REGISTERED = 713, ILLEGAL_INSTRUCTION = 715, MISALIGNED_ADDRESS = 716,
    LAUNCH_FAILED = 719, NOT_PERMITTED = 800, NOT_SUPPORTED = 801, SYSTEM_NOT_READY = 802,
    SYSTEM_DRIVER_MISMATCH = 803, STREAM_CAPTURE_UNSUPPORTED = 900, UNKNOWN = 999,
}

codes! {
    /// A Linux error number.
    Errno, "":
    EPERM = 1, ENOENT = 2, EIO = 5, EBADF = 9, EAGAIN = 11, ENOMEM = 12, EACCES = 13, EFAULT = 14,
    EBUSY = 16, EEXIST = 17, ENODEV = 19, EINVAL = 22, EPIPE = 32, ENOSYS = 38, EOVERFLOW = 75,
    EPROTONOSUPPORT = 93, EOPNOTSUPP = 95, EADDRINUSE = 98, EADDRNOTAVAIL = 99, ENETUNREACH = 101,
    ECONNRESET = 104, ETIMEDOUT = 110, ECONNREFUSED = 111, EHOSTUNREACH = 113, ECANCELED = 125,
}

impl fmt::Display for CudaCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?} ({})", self.0)
    }
}

impl fmt::Display for Errno {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self:?}, {}", std::io::Error::from_raw_os_error(self.0))
    }
}
