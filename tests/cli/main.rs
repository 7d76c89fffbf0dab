//! The product from the outside: these tests drive the binary, or the public library.

mod counts;
mod cuda;
mod data;
mod decoding;
mod doctor;
mod eval;
mod experts;
mod format_1;
mod full;
mod generate;
mod init;
#[cfg(feature = "burn")]
mod layers;
mod library;
mod long_rows;
mod lost_gpu;
mod machines;
mod merge;
mod model_files;
mod parity;
mod plan;
mod precisions;
mod quantized;
mod ready_made;
mod refusals;
mod report;
mod resume;
mod run_folder;
mod saves;
mod signals;
mod simulate;
mod support;
mod tables;
mod tiers;
mod vulkan;
