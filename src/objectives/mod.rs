//! What a run trains for. Each objective is one file over the trainer's calls, behind the trait in
//! `objective`. `reference` keeps the scores that DPO and KTO compare with, `scored` has rewarded answers,
//! and `standalone` evaluates weights outside a run.

pub mod choice;
mod dpo;
mod grpo;
mod kto;
pub mod objective;
pub mod reference;
pub mod scored;
mod sft;
pub mod standalone;
