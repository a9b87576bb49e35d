//! The one frame that every transfer needs, in a fixed form that costs next to nothing to write
//! or read: a head of 32 bytes, and a key for each of the receiver's NICs.

use bytemuck::{Pod, Zeroable};

use super::{Place, Tag};
use crate::backend::verbs::RemoteKey;
use crate::channel::MAX_NICS;
use crate::memory::MemoryKind;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub(in crate::channel) struct Flags: u8 {
        /// The receiver would rather copy the bytes itself.
        const MAY_PULL = 1;
        /// The send lasts until the receiver says that it has the bytes.
        const CONFIRM = 1 << 1;
        /// All the bytes may go to the post's place.
        const GRANTED = 1 << 2;
        /// Grants follow unasked.
        const GRANTING = 1 << 3;
    }
}

/// A [`MemoryKind`] in a byte. GPUs past the 253rd are not told apart, in reports alone.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::channel) struct Kind(u8);

impl Kind {
    #[inline]
    pub fn is_gpu(self) -> bool {
        self.0 >= 2
    }
}

impl From<MemoryKind> for Kind {
    #[inline]
    fn from(memory: MemoryKind) -> Self {
        Self(match memory {
            MemoryKind::Host => 0,
            MemoryKind::Pinned => 1,
            MemoryKind::Gpu(gpu) => gpu.min(253) as u8 + 2,
        })
    }
}

impl From<Kind> for MemoryKind {
    fn from(kind: Kind) -> Self {
        match kind.0 {
            0 => Self::Host,
            1 => Self::Pinned,
            gpu => Self::Gpu(usize::from(gpu - 2)),
        }
    }
}

/// A receive exists. Receives of one tag are posted in the order of their submission.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::channel) struct Post {
    pub id: u32,
    pub tag: Tag,
    pub len: u64,
    pub memory: Kind,
    pub flags: Flags,
    /// Meaningless without [`Flags::GRANTED`].
    pub place: Place,
}

/// Numbers are little-endian.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Record {
    flags: u8,
    memory: u8,
    tag_kind: u8,
    /// [`MARK`], plus the number of keys.
    mark: u8,
    id: u32,
    tag: u64,
    len: u64,
    address: u64,
    keys: [u32; MAX_NICS],
}

const HEAD_BYTES: usize = 32;
/// No other frame is long enough for the fourth byte of its length to be this large.
const MARK: u8 = 0x80;

impl Post {
    /// Appends the post, with its first `nics` keys, to a stream of frames.
    #[inline(always)]
    pub fn encode(&self, nics: usize, out: &mut Vec<u8>) {
        let (tag_kind, tag) = match self.tag {
            Tag::User(tag) => (0, tag),
            Tag::Write(tag) => (1, tag),
            Tag::Read(tag) => (2, tag),
        };
        let record = Record {
            flags: self.flags.bits(),
            memory: self.memory.0,
            tag_kind,
            mark: MARK + nics as u8,
            id: self.id.to_le(),
            tag: tag.to_le(),
            len: self.len.to_le(),
            address: self.place.address.to_le(),
            keys: self.place.keys.map(|key| key.0.to_le()),
        };
        let end = out.len() + HEAD_BYTES + 4 * nics;
        out.extend_from_slice(bytemuck::bytes_of(&record));
        out.truncate(end);
    }

    /// Whether the first frame of `bytes` is known to be a post.
    #[inline]
    pub fn starts(bytes: &[u8]) -> bool {
        bytes.get(3).is_some_and(|&mark| mark >= MARK)
    }

    /// Takes the post that [`starts`](Self::starts) `bytes` off them, if all of it has come.
    #[inline(always)]
    pub fn decode(bytes: &mut &[u8]) -> Result<Option<Self>, &'static str> {
        let Some((head, rest)) = bytes.split_first_chunk::<HEAD_BYTES>() else {
            return Ok(None);
        };
        let mut record = Record::zeroed();
        bytemuck::bytes_of_mut(&mut record)[..HEAD_BYTES].copy_from_slice(head);
        let (tag, nics) = (u64::from_le(record.tag), usize::from(record.mark - MARK));
        let tag = match record.tag_kind {
            0 if nics <= MAX_NICS => Tag::User(tag),
            1 if nics <= MAX_NICS => Tag::Write(tag),
            2 if nics <= MAX_NICS => Tag::Read(tag),
            _ => return Err("a post is malformed"),
        };
        let Some((sent_keys, rest)) = rest.split_at_checked(4 * nics) else {
            return Ok(None);
        };
        let mut keys = [RemoteKey(0); MAX_NICS];
        for (key, &sent) in keys.iter_mut().zip(sent_keys.as_chunks().0) {
            *key = RemoteKey(u32::from_le_bytes(sent));
        }
        *bytes = rest;
        Ok(Some(Self {
            id: u32::from_le(record.id),
            tag,
            len: u64::from_le(record.len),
            memory: Kind(record.memory),
            flags: Flags::from_bits_retain(record.flags),
            place: Place { address: u64::from_le(record.address), keys },
        }))
    }
}
