//! `/proc/PID/maps`.

use std::ops::Range;

pub struct Area<'a> {
    pub range: Range<u64>,
    pub rights: &'a str,
    pub path: &'a str,
}

pub fn areas(listing: &str) -> impl Iterator<Item = Area<'_>> {
    listing.lines().filter_map(|line| {
        let mut words = line.splitn(6, ' ');
        let (start, end) = words.next()?.split_once('-')?;
        let address = |text| u64::from_str_radix(text, 16).ok();
        Some(Area {
            range: address(start)?..address(end)?,
            rights: words.next()?,
            path: words.nth(3).unwrap_or_default().trim(),
        })
    })
}

/// Whether every byte of `range` is mapped with `right`, which is `r` or `w`.
pub fn covers(listing: &str, range: Range<u64>, right: char) -> bool {
    let mut next = range.start;
    for area in areas(listing) {
        if area.range.contains(&next) && area.rights.contains(right) {
            next = area.range.end;
        }
    }
    next >= range.end
}
