//! The product from the outside: these tests drive the binary, or the public library.

mod counts;
mod cuda;
mod doctor;
mod full;
mod init;
mod library;
mod machines;
mod parity;
mod plan;
mod precisions;
mod ready_made;
mod refusals;
mod run_folder;
mod simulate;
mod support;
mod tiers;
