//! A model's RoPEs in llama.cpp's terms: some keys, and tensors with a factor for each pair.

use super::ollama;
use super::target::{GgufTarget, ShapeKeys, refusal};
use crate::arch::rope::{LongRope, Rope, RopeScaling, Yarn};
use crate::arch::{Architecture, Attention};
use crate::error::Result;
use crate::gguf::format::GgufValue;
use crate::gguf::tensor::{GgufTensor, Slab};

/// The factor of a pair that does not turn.
const STILL: f32 = 1e30;

pub(super) struct GgufRope {
    pub keys: ShapeKeys,
    pub tensors: Vec<GgufTensor>,
}

/// That of a layer with RoPE, and with no window if there is one.
pub(super) fn full_attention(arch: &Architecture) -> &Attention {
    let rank = |it: &&Attention| (it.rope.is_none(), it.window.is_some());
    arch.attentions().min_by_key(rank).expect("a model with no attention has been refused")
}

impl GgufRope {
    pub fn of(arch: &Architecture, target: GgufTarget) -> Result<Self> {
        let unsupported = || refusal(arch, "this RoPE");
        let rope = full_attention(arch).rope.as_ref().ok_or_else(unsupported)?;
        let mut own = Self {
            keys: vec![
                ("rope.freq_base", (rope.theta as f32).into()),
                ("rope.dimension_count", rope.width().into()),
            ],
            tensors: Vec::new(),
        };
        match &rope.scaling {
            _ if target == GgufTarget::Gemma4 && rope.amplitude == 1.0 => {
                own.add_factors("rope_freqs", rope.slowdowns())
            }
            RopeScaling::Default => {}
            RopeScaling::Linear { factor } => own.add_scaling("linear", *factor),
            RopeScaling::Yarn(yarn) => own.add_yarn(rope, yarn, target).ok_or_else(unsupported)?,
            RopeScaling::LongRope(long) if target == GgufTarget::Phi3 => {
                own.add_long_rope(rope, long)
            }
            RopeScaling::Llama3 { .. } if target.is_like_llama() => {
                own.add_factors("rope_freqs", rope.slowdowns())
            }
            _ => return Err(unsupported()),
        }
        let sliding = arch.attentions().find(|it| it.window.is_some() && target.slides());
        if let Some(sliding) =
            sliding.and_then(|it| it.rope.as_ref()).filter(|_| target != GgufTarget::GptOss)
        {
            let has_own_base = sliding.theta != rope.theta;
            if sliding.scaling != RopeScaling::Default
                || has_own_base && target == GgufTarget::Olmo2
            {
                return Err(unsupported());
            }
            own.keys.push(("rope.freq_base_swa", (sliding.theta as f32).into()));
            own.keys.push(("rope.dimension_count_swa", sliding.width().into()));
        }
        if let Some(growth) = rope.query_growth() {
            own.keys.push(("attention.temperature_scale", growth.beta.into()));
            own.keys.retain(|(key, _)| *key != ORIGINAL_CONTEXT);
            own.keys.push((ORIGINAL_CONTEXT, growth.period.into()));
        }
        if matches!(target, GgufTarget::Qwen35 | GgufTarget::Qwen35Moe | GgufTarget::Qwen4) {
            // M-RoPE's three positions take turns at the pairs. In text they are equal.
            let pairs = rope.width() as i32 / 2;
            let sections = [(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0];
            own.keys.push(("rope.dimension_sections", GgufValue::list(sections, GgufValue::I32)));
        }
        own.keys.extend(ollama::rope_keys(rope, target));
        Ok(own)
    }

    fn add_factors(&mut self, name: &str, factors: impl Iterator<Item = f32>) {
        let factors = Vec::from_iter(factors.map(|factor| factor.min(STILL)));
        self.tensors.push(GgufTensor::new(
            format!("{name}.weight"),
            vec![factors.len()],
            vec![Slab::Given(factors)],
        ));
    }

    fn add_scaling(&mut self, kind: &str, factor: f64) {
        self.keys.push(("rope.scaling.type", kind.into()));
        self.keys.push(("rope.scaling.factor", (factor as f32).into()));
    }

    /// Only one architecture reads the ramp's ends, and all truncate them. gpt-oss does not ask
    /// for that, and has it from llama.cpp's own converter too.
    fn add_yarn(&mut self, rope: &Rope, yarn: &Yarn, target: GgufTarget) -> Option<()> {
        self.add_scaling("yarn", yarn.factor);
        let applied =
            (1.0 + 0.1 * yarn.factor.ln() as f32) * ollama::amplitude_in_norm(rope, target);
        self.keys.extend([
            (ORIGINAL_CONTEXT, (yarn.original as usize).into()),
            ("rope.scaling.attn_factor", (rope.amplitude / applied).into()),
            ("rope.scaling.yarn_beta_fast", (yarn.beta_fast as f32).into()),
            ("rope.scaling.yarn_beta_slow", (yarn.beta_slow as f32).into()),
            ("rope.scaling.yarn_truncate", GgufValue::Bool(yarn.truncates)),
        ]);
        let has_usual_ends = yarn.beta_fast == 32.0 && yarn.beta_slow == 1.0;
        let has_known_ends = has_usual_ends || target == GgufTarget::Mistral3;
        (has_known_ends && (yarn.truncates || target == GgufTarget::GptOss)).then_some(())
    }

    fn add_long_rope(&mut self, rope: &Rope, long: &LongRope) {
        self.keys.push((ORIGINAL_CONTEXT, (long.original as usize).into()));
        self.keys.push(("rope.scaling.attn_factor", rope.amplitude.into()));
        self.add_factors("rope_factors_long", long.long_factors.iter().copied());
        self.add_factors("rope_factors_short", long.short_factors.iter().copied());
    }
}

const ORIGINAL_CONTEXT: &str = "rope.scaling.original_context_length";
