//! The CPU's accesses to memory, and files.

use std::path::Path;
use std::ptr::NonNull;
use std::rc::Rc;
use std::sync::Arc;

use gdrkit::Pattern;
use gdrkit::backend::gpu::MemoryKind;
use gdrkit::backend::host::{RawView, ViewMode};
use gdrkit::backend::{Errno, Ptr, Span};

use crate::checker::{Clock, Mode};
use crate::finding::Site;
use crate::memory::{Chunk, Data, Pieces, Source, Space, Store, Taint, load, store};
use crate::world::World;
use crate::{Finding, FindingKind};

pub(super) struct OpenView {
    span: Span,
    site: Option<Site>,
    bytes: ViewBytes,
}

enum ViewBytes {
    /// Kept alive for the reader.
    Shared(#[expect(dead_code)] Rc<Chunk>),
    /// Stored when the view closes.
    Own(Chunk),
}

pub(super) fn host_store(len: u64) -> Result<Rc<Store>, Errno> {
    match len {
        0 => Err(Errno::EINVAL),
        1..=Space::MAX_BYTES => Ok(Store::unlimited(MemoryKind::Host, len)),
        _ => Err(Errno::ENOMEM),
    }
}

impl World {
    /// The memory of `span`, if the CPU can reach it. Otherwise a real process would crash.
    fn cpu_pieces(&mut self, process: u32, span: Span) -> Option<Pieces> {
        let pieces = self.processes[process as usize].space.resolve(span);
        let on_host = |pieces: &Pieces| {
            pieces.iter().all(|piece| piece.mapping.store.kind == MemoryKind::Host)
        };
        if pieces.as_ref().is_some_and(on_host) {
            return pieces;
        }
        match (self.cpu_party(), pieces) {
            _ if !self.processes[process as usize].alive => {}
            (Some(party), Some(_)) => {
                let summary = format!("the CPU touches {span:?}, which is GPU memory");
                let finding = self.accuse(FindingKind::HostAccessToDevice, summary, &party);
                self.report(self.origins.tell(finding, span.ptr.tag));
            }
            (Some(party), None) => self.report_unmapped(process, &party, span),
            (None, _) => {
                let summary = format!("segmentation fault: {span:?} is not host memory");
                self.report(Finding::new(FindingKind::Panic, summary).with(self.call, self.site));
            }
        }
        None
    }

    fn cpu_access(&mut self, process: u32, span: Span, mode: Mode) -> Option<Pieces> {
        let pieces = self.cpu_pieces(process, span).filter(|_| !span.is_empty())?;
        if let Some(party) = self.cpu_party() {
            self.check(&party, span, &pieces, mode);
        }
        Some(pieces)
    }

    /// Reads bytes that are only passed on.
    pub(crate) fn cpu_load(&mut self, process: u32, span: Span) -> Data {
        match self.cpu_access(process, span, Mode::Read) {
            Some(pieces) => self.load_through(span, &pieces),
            None => Data::meaningless(span.len, Taint::None),
        }
    }

    /// Reads bytes that the program looks at.
    pub(super) fn cpu_use(&mut self, process: u32, span: Span) -> Data {
        let data = self.cpu_load(process, span);
        self.cpu_check_contents(span, data.taint());
        data
    }

    /// Reads bytes for arithmetic, whose result may stay unknown.
    pub(super) fn cpu_operand(&mut self, process: u32, span: Span) -> Data {
        let data = self.cpu_load(process, span);
        self.cpu_check_contents(span, data.taint().of_operand());
        data
    }

    pub(crate) fn cpu_check_contents(&mut self, span: Span, taint: Taint) {
        if taint != Taint::None
            && let Some(party) = self.cpu_party()
        {
            self.check_contents(&party, span, taint);
        }
    }

    pub(super) fn cpu_store(&mut self, process: u32, target: Ptr, data: &Data, mode: Mode) {
        if let Some(pieces) = self.cpu_access(process, target.span(data.len()), mode) {
            store(self, &pieces, data);
        }
    }

    pub(super) fn cpu_load_flag(&mut self, process: u32, flag: Ptr) -> u64 {
        let Some(pieces) = self.cpu_pieces(process, flag.span(8)) else {
            return 0;
        };
        if let Some(party) = self.cpu_party() {
            self.check_pointer(&party, flag.span(8));
            if let Some(write) = pieces[0].last_write()
                && let Some(released) = &write.released
            {
                self.acquire(released);
                write.seen_at.set(write.seen_at.get().or(Some(party.clock.tick())));
            }
        }
        load(&pieces).to_word()
    }

    pub(super) fn open_view(&mut self, process: u32, span: Span, mode: ViewMode) -> RawView {
        let (bytes, held) = match mode {
            ViewMode::Read => {
                let (chunk, range) = self.cpu_use(process, span).contiguous();
                (NonNull::from(&chunk[range]), ViewBytes::Shared(chunk))
            }
            ViewMode::Write => {
                let pieces = self.cpu_access(process, span, Mode::Write);
                let data = pieces.map_or_else(
                    || Data::meaningless(span.len, Taint::None),
                    |pieces| load(&pieces),
                );
                let mut chunk = data.to_chunk();
                (NonNull::from(&mut chunk[..]), ViewBytes::Own(chunk))
            }
        };
        let view = OpenView { span, site: self.site, bytes: held };
        RawView { bytes, token: self.hosts.views.insert(view) as u64 }
    }

    /// The access lasts as long as the view, so it is checked again at its end.
    pub(super) fn close_view(&mut self, process: u32, id: usize) {
        let OpenView { span, site, bytes } = self.hosts.views.remove(id);
        (self.call, self.site) = ("a view", site);
        self.stats.calls += 1;
        match bytes {
            ViewBytes::Shared(_) => drop(self.cpu_access(process, span, Mode::Read)),
            ViewBytes::Own(chunk) => {
                self.cpu_store(process, span.ptr, &Data::from_chunk(chunk), Mode::Write)
            }
        }
    }

    pub(super) fn begin_block(&mut self, span: Span, owner: &Arc<str>) -> Span {
        self.call = "begin_block";
        let Some(party) = self.cpu_party() else {
            return span;
        };
        self.check_pointer(&party, span);
        self.origins.begin(span, Some(owner), self.site)
    }

    /// The bytes get a simulated address, since their real one differs from run to run.
    ///
    /// # Safety
    /// `bytes` is valid for reads and writes until it is disowned.
    pub(super) unsafe fn adopt(&mut self, process: u32, bytes: NonNull<[u8]>) -> Span {
        let Ok(store) = host_store(bytes.len() as u64) else {
            return Span::default();
        };
        let span = self.map(process, store, Source::Adopted, None).span;
        // SAFETY: passed on to the caller.
        self.cpu_store(
            process,
            span.ptr,
            &Data::from_slice(unsafe { bytes.as_ref() }),
            Mode::Write,
        );
        self.hosts.adopted.insert((process, span.address()), bytes);
        span
    }

    pub(super) fn disown(&mut self, process: u32, span: Span) {
        if let Some(mapping) = self.mapping_to_free(process, span.ptr, &[Source::Adopted])
            && let Some(mut bytes) = self.hosts.adopted.remove(&(process, span.address()))
        {
            // SAFETY: whoever adopted the bytes keeps them valid until now.
            mapping.store.load().copy_to(unsafe { bytes.as_mut() });
            self.free(&mapping, false);
        }
    }

    /// A file's memory, extended with zeros.
    pub(super) fn file_store(
        &mut self,
        path: Option<&Path>,
        min_len: u64,
    ) -> Result<Rc<Store>, Errno> {
        let old =
            path.and_then(|path| self.hosts.files.get(path)).map(|(store, _)| Rc::clone(store));
        if let Some(long_enough) = old.as_ref().filter(|old| old.len >= min_len.max(1)) {
            return Ok(Rc::clone(long_enough));
        }
        let (new, mut data) = (host_store(min_len)?, old.map(|old| old.load()).unwrap_or_default());
        data.append(Data::from_pattern(&Pattern::byte(0), min_len - data.len()));
        new.initialize(&data);
        self.hosts
            .files
            .extend(path.map(|path| (path.to_owned(), (Rc::clone(&new), Clock::default()))));
        Ok(new)
    }

    pub(super) fn publish_file(&mut self, path: &Path, contents: &[u8]) {
        let store = Store::unlimited(MemoryKind::Host, contents.len() as u64);
        store.initialize(&Data::from_slice(contents));
        let clock = self.publish();
        self.hosts.files.insert(path.to_owned(), (store, clock));
    }

    pub(super) fn read_file(&mut self, path: &Path) -> Option<Vec<u8>> {
        let (store, clock) = self.hosts.files.get(path)?.clone();
        self.acquire(&clock);
        Some(store.load().to_chunk().to_vec())
    }
}
