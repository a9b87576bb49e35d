//! Turning return codes into errors that name the rank and the caller's line.
//!
//! A closure would hide the caller's line, so these helpers take the place of `map_err`.

use std::io;

use gdrkit::backend::{Cause, DeviceError, Errno, Result};

/// Makes the errors of one rank.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Errors {
    rank: Option<u32>,
}

impl Errors {
    pub(crate) fn on_rank(rank: u32) -> Self {
        Self { rank: Some(rank) }
    }

    #[cold]
    #[track_caller]
    pub(crate) fn of(self, call: &'static str, cause: impl Into<Cause>) -> DeviceError {
        self.claim(DeviceError::new(call, cause))
    }

    /// An error that was made elsewhere, or earlier, as this caller's.
    #[cold]
    #[track_caller]
    pub(crate) fn claim(self, error: DeviceError) -> DeviceError {
        let error = error.at(std::panic::Location::caller());
        match self.rank {
            Some(rank) => error.on_rank(rank),
            None => error,
        }
    }

    /// The stored outcome of something that is tried once, such as loading a library.
    #[inline]
    #[track_caller]
    pub(crate) fn stored<T>(self, outcome: &Result<T>) -> Result<&T> {
        match outcome {
            Ok(value) => Ok(value),
            Err(error) => Err(self.claim(error.clone())),
        }
    }

    #[inline]
    #[track_caller]
    pub(crate) fn os<T>(
        self,
        call: &'static str,
        outcome: Result<T, impl Into<io::Error>>,
    ) -> Result<T> {
        match outcome {
            Ok(value) => Ok(value),
            Err(error) => Err(self.of_io(call, &error.into())),
        }
    }

    /// Like [`os`](Self::os), for a call on a file or an address, which the error then names.
    #[track_caller]
    pub(crate) fn os_on<T>(
        self,
        call: &'static str,
        subject: impl std::fmt::Display,
        outcome: io::Result<T>,
    ) -> Result<T> {
        self.os(call, outcome).map_err(|error| {
            let detail = match error.detail() {
                Some(detail) => format!("{subject}: {detail}"),
                None => subject.to_string(),
            };
            error.with_detail(detail)
        })
    }

    #[cold]
    #[track_caller]
    fn of_io(self, call: &'static str, error: &io::Error) -> DeviceError {
        let errno = match (error.raw_os_error(), error.kind()) {
            (Some(code), _) => return self.of(call, Errno(code)),
            (None, io::ErrorKind::NotFound) => Errno::ENOENT,
            (None, io::ErrorKind::PermissionDenied) => Errno::EACCES,
            (None, io::ErrorKind::InvalidInput) => Errno::EINVAL,
            (None, _) => Errno::EIO,
        };
        self.of(call, errno).with_detail(error.to_string())
    }
}
