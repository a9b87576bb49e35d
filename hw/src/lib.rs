//! The traits of gdrkit on real hardware.
