//! The scenarios that hardware runs too, each on every lane.

use crate::setup::{Setup, explore};

macro_rules! on_every_lane {
    ($($module:ident: $($name:ident)*;)*) => {
        $($(#[test]
        fn $name() {
            explore(Setup::ALL, 0..1, |setup, rank| setup.play(rank, stringify!($name)));
        })*)*
    };
}

gdrkit::channel_scenarios!(on_every_lane);
