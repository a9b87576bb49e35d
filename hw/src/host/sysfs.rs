//! Reading the small files of sysfs and procfs. What cannot be read is `None` or empty.

use std::fs;
use std::path::Path;
use std::str::FromStr;

use gdrkit::topology::PcieLink;

pub(crate) fn text(path: impl AsRef<Path>) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    Some(text.trim().to_owned()).filter(|text| !text.is_empty())
}

/// The first word of a file, as a number.
pub(crate) fn number<T: FromStr>(path: impl AsRef<Path>) -> Option<T> {
    text(path)?.split_whitespace().next()?.parse().ok()
}

pub(super) fn hexadecimal(word: &str) -> Option<u64> {
    u64::from_str_radix(word.trim_start_matches("0x"), 16).ok()
}

/// The names in a folder, with `mlx5_2` before `mlx5_10`.
pub(crate) fn names(folder: impl AsRef<Path>) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names: Vec<String> = entries.map(|entry| name(&entry.path())).collect();
    names.sort_by(|a, b| (a.len(), a).cmp(&(b.len(), b)));
    names
}

pub(super) fn name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Whether a folder stands for a PCI function, and so has a name like `0000:3b:00.0`.
pub(super) fn is_pci_function(folder: &Path) -> bool {
    let name = name(folder);
    name.chars().filter(|c| !c.is_ascii_hexdigit()).eq("::.".chars())
}

/// A PCI function's `current` or `max` link.
pub(super) fn link(function: &Path, which: &str) -> PcieLink {
    let read = |figure| text(function.join(format!("{which}_link_{figure}"))).unwrap_or_default();
    PcieLink::from_text(&read("speed"), &read("width"))
}

/// The CPUs of a list such as `0-3,8`.
pub(super) fn cpu_list(list: &str) -> impl Iterator<Item = usize> {
    let ranges = list.trim().split(',').filter_map(|range| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse().ok()?..=last.parse().ok()?)
    });
    ranges.flatten()
}
