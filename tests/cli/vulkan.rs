//! Training through `vulkan:0`. A software driver will do.

use crate::support::{Case, assert_refused};

const DEVICE: &str = "hardware.devices=vulkan:0";

#[test]
fn without_the_feature_or_a_driver_the_cure_is_named() {
    let cure = if cfg!(feature = "vulkan") { "vulkaninfo" } else { "--features vulkan" };
    let case = Case::new("qwen3");
    assert_refused(case.finetune(&[DEVICE]).env("VK_DRIVER_FILES", "none.json"), "vulkan:0", cure);
    let mixed = r#"hardware.devices=["cuda:0", "vulkan:0"]"#;
    assert_refused(&mut case.finetune(&[mixed]), "mixes CUDA with Vulkan", "one kind");
}

#[cfg(feature = "vulkan")]
mod with_a_driver {
    use super::*;
    use crate::support::{BF16, F32, TOO_SMALL, WEIGHTS, answers, exits, smallest_budget};

    #[test]
    #[ignore = "needs a Vulkan driver"]
    fn lora_in_f32_matches_the_cpu_and_pytorch() {
        let case = Case::new("qwen3");
        exits(0, &mut case.finetune(&["output.dir=cpu"]));
        let stderr = exits(0, &mut case.finetune(&[DEVICE, "train.precision=f32"]));
        assert!(stderr.contains("vulkan:0"), "{stderr}");
        case.assert_follows("run", "cpu/metrics.jsonl", &format!("cpu/{WEIGHTS}"), F32);
        case.assert_follows("run", "exact.jsonl", "exact.safetensors", F32);
    }

    #[test]
    #[ignore = "needs a Vulkan driver"]
    fn gemma_3_matches_pytorch_with_its_head_whole() {
        let case = Case::new("gemma3").with_head_tiles(3);
        exits(0, &mut case.finetune(&[DEVICE, "train.precision=f32"]));
        case.assert_follows("run", "exact.jsonl", "exact.safetensors", F32);
    }

    #[test]
    #[ignore = "needs a Vulkan driver"]
    fn two_workers_stream_a_windowed_model_in_bf16() {
        let case = Case::new("mistral");
        let two = r#"hardware.devices=["vulkan:0", "vulkan:0"]"#;
        exits(0, &mut case.finetune(&["train.precision=bf16", "output.dir=cpu"]));
        let vram = smallest_budget(&mut case.finetune(&[two, TOO_SMALL]));
        let stderr = exits(0, &mut case.finetune(&[two, &vram]));
        assert!(stderr.contains("in bf16") && stderr.contains("weights streamed"), "{stderr}");
        case.assert_follows("run", "cpu/metrics.jsonl", &format!("cpu/{WEIGHTS}"), BF16);
    }

    #[test]
    #[ignore = "needs a Vulkan driver"]
    fn what_it_cannot_do_is_refused() {
        let case = Case::new("qwen3");
        for (setting, cause, cure) in [
            ("train.precision=f16", "cannot yet work in f16", "bf16"),
            ("model.quantize=nf4", "cannot yet run quantised weights", "model.quantize"),
            ("hardware.devices=vulkan:99", "there is no vulkan:99", "rpipe doctor"),
        ] {
            assert_refused(&mut case.finetune(&[DEVICE, setting]), cause, cure);
        }
        assert_refused(&mut Case::new("qwen3_moe").finetune(&[DEVICE]), "experts", "NVIDIA");
        assert_refused(&mut Case::new("qwen3_5").finetune(&[DEVICE]), "Gated DeltaNet", "NVIDIA");
        for name in ["gemma4", "qwen4"] {
            assert_refused(&mut Case::new(name).finetune(&[DEVICE]), "cannot yet", "NVIDIA");
        }
        assert!(answers(&mut case.rpipe(&["doctor"])).contains("\nvulkan:0 "));
    }
}
