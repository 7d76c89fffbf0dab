//! Where Ollama's own code for a family reads a file otherwise than llama.cpp does.

use super::target::{GgufTarget, ShapeKeys};
use crate::arch::Architecture;
use crate::arch::rope::{Rope, RopeScaling};
use crate::gguf::format::GgufValue;

/// Every so many layers of Gemma 3, Ollama has one with no window.
const GEMMA3_PERIOD: usize = 6;
const GEMMA3_SLIDING_THETA: f64 = 1e4;

/// The part of RoPE's amplitude that the queries' norm carries, since Qwen3 would lose it.
pub(super) fn amplitude_in_norm(rope: &Rope, target: GgufTarget) -> f32 {
    if matches!(target, GgufTarget::Qwen3 | GgufTarget::Qwen3Moe) { rope.amplitude } else { 1.0 }
}

/// Mistral 3's RoPE, under Ollama's names.
pub(super) fn rope_keys(rope: &Rope, target: GgufTarget) -> ShapeKeys {
    let mut keys = ShapeKeys::new();
    if target != GgufTarget::Mistral3 {
        return keys;
    }
    keys.extend(rope.query_growth().map(|growth| ("rope.scaling_beta", growth.beta.into())));
    if let RopeScaling::Yarn(yarn) = &rope.scaling {
        keys.push(("rope.scaling.beta_fast", (yarn.beta_fast as f32).into()));
        keys.push(("rope.scaling.beta_slow", (yarn.beta_slow as f32).into()));
        // It takes any two of these for an amplitude of 1, and none for YaRN's usual one.
        if rope.amplitude == 1.0 {
            keys.push(("rope.scaling.mscale", GgufValue::F32(1.0)));
            keys.push(("rope.scaling.mscale_all_dim", GgufValue::F32(1.0)));
        }
    }
    keys
}

impl Architecture {
    /// What it has that llama.cpp computes rightly, and Ollama does not.
    pub fn ollama_misfit(&self) -> Option<&'static str> {
        match GgufTarget::of(self).ok()? {
            GgufTarget::Qwen35 | GgufTarget::Qwen35Moe => {
                let mut ropes = self.attentions().filter_map(|it| it.rope.as_ref());
                ropes.any(|it| it.scaling != RopeScaling::Default).then_some("scaled RoPE")
            }
            GgufTarget::Gemma3 => {
                let is_usual = self.attentions().zip(1..).all(|(attention, number)| {
                    let theta = attention.rope.as_ref().map(|it| it.theta);
                    match attention.window {
                        Some(_) => {
                            number % GEMMA3_PERIOD != 0 && theta == Some(GEMMA3_SLIDING_THETA)
                        }
                        None => number % GEMMA3_PERIOD == 0,
                    }
                });
                (!is_usual).then_some("sliding layers, which differ from the published models'")
            }
            _ => None,
        }
    }
}
