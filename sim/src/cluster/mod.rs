//! Descriptions of the clusters that can be simulated.
