//! Sizes in bytes as people type and read them. K, M, G and T are powers of 1024.

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];

/// Text that is not a size.
#[derive(Debug, thiserror::Error, PartialEq, Eq)]
#[error("expected a size such as 4096, 64K, 1.5M or 2G (powers of 1024)")]
pub struct NotASize;

/// Reads a size. It fits clap's `value_parser`.
///
/// ```
/// use gdrkit_bench::size;
///
/// assert_eq!(size::parse("1.5k"), Ok(1536));
/// assert_eq!(size::parse("8 MiB"), Ok(8 << 20));
/// assert!(size::parse("-1").is_err());
/// ```
pub fn parse(text: &str) -> Result<u64, NotASize> {
    let text = text.trim().to_ascii_lowercase();
    let number = text.trim_end_matches(|c: char| c.is_ascii_alphabetic());
    let unit: u64 = match &text[number.len()..] {
        "" | "b" => 1,
        "k" | "kb" | "kib" => 1 << 10,
        "m" | "mb" | "mib" => 1 << 20,
        "g" | "gb" | "gib" => 1 << 30,
        "t" | "tb" | "tib" => 1 << 40,
        _ => return Err(NotASize),
    };
    let number = number.trim_end();
    if let Ok(whole) = number.parse::<u64>() {
        return whole.checked_mul(unit).ok_or(NotASize);
    }
    let bytes = number.parse::<f64>().map_err(|_| NotASize)? * unit as f64;
    if unit > 1 && (1.0..u64::MAX as f64).contains(&bytes) {
        Ok(bytes as u64)
    } else {
        Err(NotASize)
    }
}

/// Writes a size in the largest unit that it fills, with at most two decimals.
///
/// ```
/// use gdrkit_bench::size;
///
/// assert_eq!(size::format(1 << 20), "1 MiB");
/// assert_eq!(size::format(1536), "1.5 KiB");
/// ```
pub fn format(bytes: u64) -> String {
    let power = (bytes.max(1).ilog(1024) as usize).min(UNITS.len() - 1);
    let number = format!("{:.2}", bytes as f64 / 1024f64.powi(power as i32));
    let number = number.trim_end_matches('0').trim_end_matches('.');
    format!("{number} {}", UNITS[power])
}
