//! Benchmarks, run files and reports.
