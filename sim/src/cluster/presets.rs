//! The built-in descriptions, each parsed once in a process.

use std::path::Path;
use std::sync::OnceLock;

use super::{Cluster, description};

const TEXTS: [&str; Cluster::PRESETS.len()] = [
    include_str!("presets/h100-ndr.toml"),
    include_str!("presets/a100-hdr.toml"),
    include_str!("presets/v100-edr.toml"),
    include_str!("presets/pcie-roce.toml"),
];

static PARSED: [OnceLock<Cluster>; TEXTS.len()] = [const { OnceLock::new() }; TEXTS.len()];

pub(super) fn find(name: &str) -> Option<Cluster> {
    let is_named = |preset: &&str| preset.eq_ignore_ascii_case(name);
    let index = Cluster::PRESETS.iter().position(is_named)?;
    let parse = || match index {
        0 => description::read_complete(TEXTS[0]),
        _ => description::read(name, TEXTS[index], Path::new("")),
    };
    let preset = PARSED[index].get_or_init(|| parse().expect("the presets are valid"));
    Some(preset.clone())
}
