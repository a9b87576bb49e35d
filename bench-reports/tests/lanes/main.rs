//! The channel through the program, and on both backends at once.

mod async_engine;
mod benchmarks;
mod ipc;
mod pipes;
mod readme;

#[test]
fn the_readme_shows_its_test() {
    let readme = concat!(env!("CARGO_MANIFEST_DIR"), "/../README.md");
    let (readme, test) = (std::fs::read_to_string(readme), include_str!("readme.rs"));
    assert!(readme.unwrap().contains(&format!("```rust\n{test}```\n")));
    assert!(test.lines().count() <= 30);
}
