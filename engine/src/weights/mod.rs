//! Reading, quantising and writing checkpoints.

mod added_rows;
mod carried;
pub mod checkpoint;
pub mod convert;
pub mod encoding;
pub mod export;
pub mod folder;
pub mod given;
pub mod layout;
pub mod ngram_tables;
pub mod packed;
mod pieces;
pub mod published;
mod random;
pub mod rounding;
pub mod source;
mod transposed;
pub mod untrained;
