//! LoRA: its settings, its forward and backward passes, and PEFT's files.

pub mod config;
pub mod dora;
pub mod files;
pub mod lora;
pub mod low_rank;
