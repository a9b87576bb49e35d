//! Copying a buffer out of its scope.

use super::{Key, Manager, Mirroring, Request, Result, Workspace};
use crate::Backend;
use crate::memory::{Buffer, MemoryKind};

impl<B: Backend> Buffer<B> {
    /// A copy in an allocation of its own, which no scope ends. It waits for work on the source.
    #[track_caller]
    pub fn detached_copy(&self) -> Result<Self> {
        self.check_readable()?;
        let mut copy = Self::new(self.backend(), self.kind(), self.len())?;
        copy.copy_from(self)?;
        Ok(copy)
    }
}

impl<B: Backend> Workspace<B> {
    /// A copy of `source` in this workspace, which is open. It waits for work on the source. Host
    /// memory goes to the mirror, if there is one.
    #[track_caller]
    pub fn copy_in(&self, source: &Buffer<B>) -> Result<Buffer<B>> {
        source.check_readable()?;
        let host = match self.config().mirroring {
            Mirroring::Off => false,
            Mirroring::Full => !matches!(source.kind(), MemoryKind::Gpu(_)),
            Mirroring::HostOnly => true,
        };
        let mut copy = self.request(Request { host, ..Request::bytes(source.len()) })?;
        copy.copy_from(source)?;
        Ok(copy)
    }
}

/// Each move first refuses a source whose scope has closed. It returns the copy, or `None` where the
/// source will do as it is, so `.unwrap_or(source)` always gives the buffer to go on with. The source
/// stays valid, and the current workspace stays current.
impl<B: Backend> Manager<B> {
    /// Copies an attached buffer to memory that no scope ends.
    #[track_caller]
    pub fn detach(&self, source: &Buffer<B>) -> Result<Option<Buffer<B>>> {
        lift(source, None)
    }

    /// Copies an attached buffer to the [`parent`](Self::parent), or detaches it if there is none.
    #[track_caller]
    pub fn leverage(&self, source: &Buffer<B>) -> Result<Option<Buffer<B>>> {
        lift(source, self.parent().as_deref())
    }

    /// Copies an attached buffer to an open workspace. With an unknown name, the source will do.
    #[track_caller]
    pub fn leverage_to<'k>(
        &self,
        target: impl Into<Key<'k>>,
        source: &Buffer<B>,
    ) -> Result<Option<Buffer<B>>> {
        source.check_readable()?;
        match self.get(target) {
            Some(target) => lift(source, Some(&target)),
            None => Ok(None),
        }
    }

    /// Like [`leverage_to`](Self::leverage_to), but an unknown name is an error.
    #[track_caller]
    pub fn leverage_to_existing<'k>(
        &self,
        target: impl Into<Key<'k>>,
        source: &Buffer<B>,
    ) -> Result<Option<Buffer<B>>> {
        source.check_readable()?;
        lift(source, Some(&*self.existing(target.into())?))
    }

    /// Copies an attached buffer to a workspace if that is open, and otherwise detaches it.
    #[track_caller]
    pub fn leverage_or_detach<'k>(
        &self,
        target: impl Into<Key<'k>>,
        source: &Buffer<B>,
    ) -> Result<Option<Buffer<B>>> {
        lift(source, self.get(target).as_deref().filter(|target| target.is_open()))
    }

    /// Copies any buffer into the current workspace. With none current, the source will do.
    #[track_caller]
    pub fn migrate(&self, source: &Buffer<B>) -> Result<Option<Buffer<B>>> {
        source.check_readable()?;
        self.current().map(|current| current.copy_in(source)).transpose()
    }

    /// Like [`migrate`](Self::migrate), but with no current workspace it detaches.
    #[track_caller]
    pub fn migrate_or_detach(&self, source: &Buffer<B>) -> Result<Option<Buffer<B>>> {
        match self.migrate(source)? {
            None => self.detach(source),
            copy => Ok(copy),
        }
    }
}

/// Copies `source` to a workspace or out of all, unless it is there already or detached.
#[track_caller]
fn lift<B: Backend>(
    source: &Buffer<B>,
    target: Option<&Workspace<B>>,
) -> Result<Option<Buffer<B>>> {
    source.check_readable()?;
    match target {
        _ if source.workspace().is_none() => Ok(None),
        Some(target) if target.owns(source) => Ok(None),
        Some(target) => target.copy_in(source).map(Some),
        None => source.detached_copy().map(Some),
    }
}
