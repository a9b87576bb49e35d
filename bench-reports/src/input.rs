//! Reading the text files that users bring.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::size;

/// The largest text file that is read: far above a run file of 1,024 ranks, or a log with
/// `NCCL_DEBUG=INFO`.
pub const MAX_TEXT_BYTES: u64 = 256 << 20;

/// Reads a text file, or standard input for `-`. Errors name the file.
///
/// The text is UTF-8, or UTF-16 if a byte order mark says so; the mark is removed, and bytes that
/// are not text become U+FFFD.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = read_bytes(path).with_context(|| format!("cannot read {}", path.display()))?;
    Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
}

/// The bytes of a file, or of standard input for `-`, up to the same limit.
pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    let source: Box<dyn Read> =
        if path == Path::new("-") { Box::new(io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    source.take(MAX_TEXT_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(
        bytes.len() as u64 <= MAX_TEXT_BYTES,
        "it is larger than the limit of {}",
        size::format(MAX_TEXT_BYTES)
    );
    Ok(bytes)
}
