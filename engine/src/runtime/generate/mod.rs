//! Generating text on a trainer's executor. `decoder` queues the texts and makes each step's
//! micro-batches of them, `slots` holds those under way, and `sampler` picks a token from the logits.

pub mod decoder;
pub mod sampler;
mod slots;
