//! llama.cpp's files: their `format`, and the `tensor`s that are cut out of a model's own.

pub mod format;
pub mod tensor;
