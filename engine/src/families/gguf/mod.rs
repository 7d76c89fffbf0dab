//! The families as llama.cpp has them: the `target` of each, its `metadata` with that of its `rope`, and its
//! `tensors`. A model that llama.cpp would run with other maths is refused. `ollama` has what that needs besides.

mod feed_forward;
mod mapper;
mod metadata;
mod mixers;
mod ollama;
mod rope;
mod streams;
mod target;
mod tensors;

pub(crate) use metadata::hash_metadata;
pub(crate) use tensors::tensors;
