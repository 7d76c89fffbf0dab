//! What the commands other than `finetune` do, as functions.

mod advice;
pub mod data;
pub mod doctor;
pub mod evaluate;
pub mod export;
pub mod merge;
mod merging;
pub mod plan;
pub mod simulate;
