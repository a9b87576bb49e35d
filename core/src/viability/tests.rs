//! Viability on made-up machines.
