//! The product from the outside: these tests drive the binary, or the public library.

mod counts;
mod cuda;
mod decoding;
mod doctor;
mod full;
mod generate;
mod library;
mod machines;
mod merge;
mod parity;
mod plan;
mod precisions;
mod refusals;
mod run_folder;
mod simulate;
mod support;
mod tiers;
