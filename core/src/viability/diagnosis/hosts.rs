//! Host names as Slurm and pdsh write and read them.

use std::collections::BTreeMap;

/// `gpu-[01-03,07],login`, for `gpu-01`, `gpu-02`, `gpu-03`, `gpu-07` and `login`.
///
/// ```
/// assert_eq!(gdrkit::viability::host_list(["n9", "n10", "n12"]), "n[9-10,12]");
/// ```
pub fn host_list<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    let mut families: BTreeMap<&str, Vec<(u64, &str)>> = BTreeMap::new();
    let mut words = Vec::new();
    for name in names {
        let (stem, digits) =
            name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        match digits.parse::<u32>() {
            Ok(number) => families.entry(stem).or_default().push((number.into(), digits)),
            Err(_) => words.push(name.to_owned()),
        }
    }
    let families = families.into_iter().map(|(stem, mut numbers)| {
        numbers.sort_unstable();
        let follows = |&(number, digits): &(u64, &str), &(_, next): &(u64, &str)| {
            format!("{:01$}", number + 1, digits.len()) == next
        };
        let range = |run: &[(u64, &str)]| match run {
            [(_, first), .., (_, last)] => format!("{first}-{last}"),
            _ => run[0].1.to_owned(),
        };
        match &numbers[..] {
            [(_, digits)] => format!("{stem}{digits}"),
            _ => format!(
                "{stem}[{}]",
                Vec::from_iter(numbers.chunk_by(follows).map(range)).join(",")
            ),
        }
    });
    families.chain(words).collect::<Vec<_>>().join(",")
}
