//! The `gdrkit` program.

fn main() {}
