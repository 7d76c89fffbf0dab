//! Quantised frozen weights, against what `tests/reference/record_quantized.py` recorded.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;

use rpipe_engine::Precision;
use rpipe_standin::StandIn;
use safetensors::SafeTensors;
use serde_json::json;

use crate::decoding::{Subject, difference};
use crate::eval::evaluate;
use crate::support::{BF16, Case, NVME, WEIGHTS, answers, assert_refused, exits};

const PUBLISHED: [&str; 4] = ["nf4", "nested", "fp8", "mxfp4"];
const IN_BF16: &str = "train.precision=bf16";

/// Trains on the model in `folder`, into `run`.
fn train(case: &Case, folder: &str, run: &str, settings: &[&str]) -> String {
    let model = format!("model.path={folder}");
    let run = format!("output.dir={run}");
    let sizes = ["hardware.micro_batch_tokens=64", "hardware.round_size=2"];
    exits(0, case.finetune(&[&[&*model, &run], &sizes[..], settings].concat()).arg("--overwrite"))
}

/// Puts the model in `folder`, in bf16, in `widened`: the merge of an adapter that has learnt nothing.
fn widen(case: &Case, folder: &str) {
    train(case, folder, "idle", &["train.steps=1"]);
    exits(0, &mut case.rpipe(&["merge", "idle", "--out", "widened"]));
}

#[test]
fn published_weights_widen_as_their_own_code_does_on_the_host_and_on_the_device() {
    for folder in PUBLISHED {
        let case = Case::new("quantized");
        widen(&case, folder);
        let bytes = case.read("widened/model.safetensors");
        let merged = SafeTensors::deserialize(&bytes).unwrap();
        let digests: BTreeMap<String, String> =
            serde_json::from_slice(&case.read(&format!("{folder}/digests.json"))).unwrap();
        assert!(digests.len() >= 2 && !case.text("widened/config.json").contains("quantization"));
        for (name, digest) in digests {
            let found = xxhash_rust::xxh3::xxh3_64(merged.tensor(&name).unwrap().data());
            assert_eq!(format!("{found:016x}"), digest, "{name} of {folder}");
        }

        train(&case, "widened", "plain", &[IN_BF16]);
        for tier in [&[][..], &NVME] {
            let stderr = train(&case, folder, "run", &[&[IN_BF16], tier].concat());
            assert!(
                stderr.contains(&format!(" are in {}", folder.replace("nested", "nf4"))),
                "{stderr}"
            );
            case.assert_same_run("plain");
        }
        let logits = |model| {
            let adapter = Some("run/adapter");
            Subject { case: &case, model, adapter, precision: Precision::Bf16 }.logits(9, 1)
        };
        assert_eq!(difference(&logits(folder), &logits("widened")), 0.0, "{folder}");
    }
}

#[test]
fn a_full_fine_tune_starts_from_the_widened_weights_and_saves_floats() {
    let case = Case::new("quantized");
    widen(&case, "mxfp4");
    train(&case, "widened", "plain", &["train.method=full"]);
    train(&case, "mxfp4", "run", &["train.method=full"]);
    case.assert_same_run("plain");
    assert!(!case.text("run/model/config.json").contains("quantization"));
}

#[test]
fn nf4_gives_the_codes_of_bitsandbytes_and_they_are_kept_until_the_model_changes() {
    let case = Case::new("quantized");
    train(&case, "nf4", "theirs", &[]);
    train(&case, "model", "run", &["model.quantize=nf4"]);
    case.assert_same_run("theirs");

    let made = || {
        train(&case, "model", "run", &["model.quantize=nf4", NVME[0], NVME[1]]);
        case.assert_same_run("theirs");
        let [copy] = &case.scratch_files()[..] else { panic!("{:?}", case.scratch_files()) };
        let found = copy.metadata().unwrap();
        assert!(found.len() < case.read("model/model.safetensors").len() as u64 / 3);
        found.modified().unwrap()
    };
    let first = made();
    assert_eq!(made(), first);
    let open = |path| File::options().write(true).open(path).unwrap();
    open(case.scratch_files().remove(0)).write_all_at(&[0; 512], 4096).unwrap();
    made();
    open(case.scratch_files().remove(0)).set_len(999).unwrap();
    made();

    // A copy of other weights, of the same size and date.
    let weights = case.path("model/model.safetensors");
    let sound = case.read("model/model.safetensors");
    let date = weights.metadata().unwrap().modified().unwrap();
    open(weights.clone()).write_all_at(&[0; 8192], sound.len() as u64 * 3 / 4).unwrap();
    open(weights.clone()).set_modified(date).unwrap();
    train(&case, "model", "run", &["model.quantize=nf4", NVME[0], NVME[1]]);
    assert!(case.read(&format!("run/{WEIGHTS}")) != case.read(&format!("theirs/{WEIGHTS}")));
    case.write("model/model.safetensors", sound);
    open(weights).set_modified(date).unwrap();
    made();
}

#[test]
fn an_adapter_is_evaluated_on_both_bases_and_each_merge_carries_its_own_figure() {
    let case = Case::new("quantized");
    let stderr = train(&case, "model", "run", &["model.quantize=nf4", "data.eval_share=0.3"]);
    let loss = |found: serde_json::Value| found["eval_loss"].as_f64().unwrap();
    let on_nf4 = loss(case.lines("run/metrics.jsonl").pop().unwrap());
    let on_original = loss(evaluate(&case, "run", &["model.quantize=none"]));
    assert!((on_nf4 - on_original).abs() > 2e-3, "{on_nf4} and {on_original}");
    assert!(
        stderr.contains(&format!("on the original base: held-out loss {on_original:.4}")),
        "{stderr}"
    );
    let shows =
        |file: &str| [on_nf4, on_original].map(|it| case.text(file).contains(&format!("{it:.3}")));
    assert_eq!(shows("run/adapter/README.md"), [true, true]);
    assert_eq!(shows("run/report.html"), [true, true]);

    case.start_afresh();
    for (flags, expected, shown) in
        [(&[][..], on_original, [false, true]), (&["--quantized-base"], on_nf4, [true, false])]
    {
        exits(0, case.rpipe(&["merge", "run", "--out", "out", "--dtype", "f32"]).args(flags));
        let found =
            loss(evaluate(&case, "recipe.toml", &["model.path=out", "data.eval_share=0.3"]));
        assert!((found - expected).abs() < 1e-4, "{found} should be {expected}");
        assert_eq!(shows("out/README.md"), shown);
        std::fs::remove_dir_all(case.path("out")).unwrap();
    }
    train(&case, "model", "run", &[]);
    let mut command = case.rpipe(&["merge", "run", "--out", "out", "--quantized-base"]);
    assert_refused(&mut command, "model.quantize", "leave it out");
}

#[test]
fn fp8_stays_nearer_to_the_unquantised_run_than_nf4() {
    let case = Case::new("quantized");
    let [plain, fp8, nf4] = ["none", "fp8", "nf4"].map(|form| {
        train(&case, "model", form, &[&format!("model.quantize={form}")]);
        case.tensors(&format!("{form}/{WEIGHTS}"))
            .into_values()
            .flat_map(|it| it.1)
            .collect::<Vec<_>>()
    });
    let off = |other: &[f64]| plain.iter().zip(other).map(|(a, b)| (a - b).powi(2)).sum::<f64>();
    assert!(0.0 < off(&fp8) && 2.0 * off(&fp8) < off(&nf4), "{} and {}", off(&fp8), off(&nf4));
}

#[test]
fn experts_that_rpipe_quantises_follow_their_plain_run() {
    let case = Case::new("quantized");
    widen(&case, "mxfp4");
    let [plain, fp8] = ["none", "fp8"].map(|form| {
        train(&case, "widened", form, &[&format!("model.quantize={form}"), NVME[0], NVME[1]]);
        case.lines(&format!("{form}/metrics.jsonl"))[7]["loss"].as_f64().unwrap()
    });
    assert!(plain != fp8 && (fp8 / plain - 1.0).abs() < 0.02, "{fp8} and {plain}");
}

#[test]
fn stand_in_gpus_are_sent_packed_weights_and_follow_the_cpu() {
    for folder in ["nested", "fp8", "mxfp4"] {
        let case = Case::new("quantized");
        let machine = StandIn::new();
        train(&case, folder, "cpu", &[IN_BF16]);
        let mut command =
            case.finetune(&[&format!("model.path={folder}"), "hardware.devices=auto"]);
        machine.apply(&mut command);
        exits(0, &mut command);
        assert!(machine.report().expect_clean().gpus[0].kernels.contains_key("dequantize"));
        case.assert_metrics_follow("run", "cpu/metrics.jsonl", BF16);
    }
}

#[test]
fn what_cannot_be_quantised_or_read_is_refused_by_name() {
    let case = Case::new("quantized");
    let refused =
        |settings: &[&str], cause, cure| assert_refused(&mut case.finetune(settings), cause, cure);
    refused(&["model.path=fp8", "model.quantize=nf4"], "already in fp8", "remove model.quantize");
    refused(&["model.quantize=nf4", "train.precision=fp8"], "model.quantize", "bf16");
    refused(&["model.path=nf4", "train.precision=fp8"], "would unpack", "bf16");
    assert_refused(
        &mut Case::new("llama2").finetune(&["model.quantize=nf4"]),
        "multiples of 64",
        "unquantised",
    );
    case.write("gguf/model-Q4_K_M.gguf", "GGUF");
    for path in ["gguf", "gguf/model-Q4_K_M.gguf", "someone/Model-GGUF"] {
        assert_refused(
            &mut case.finetune(&[&format!("model.path={path}")]),
            "is in GGUF",
            "safetensors",
        );
    }
    for (config, cause) in [
        (json!({"quant_method": "gptq"}), "(gptq) are not supported"),
        (json!({"quant_method": "fp8"}), "not in blocks of 128"),
        (json!({"quant_method": "bitsandbytes", "load_in_8bit": true}), "bitsandbytes int8"),
        (json!({"quant_method": "bitsandbytes", "load_in_4bit": true}), "bitsandbytes fp4"),
        (json!({"quant_method": "fp8", "weight_block_size": [128, 128]}), "q_proj.weight in fp8"),
    ] {
        case.edit_json("model/config.json", |all| all["quantization_config"] = config);
        refused(&[], cause, "bf16");
    }
}

#[test]
fn a_resume_notices_a_changed_scale() {
    let changes = [("fp8", "_scale_inv"), ("nested", "nested_absmax"), ("mxfp4", "_scales")];
    for (folder, end) in changes {
        let case = Case::new("quantized");
        let file = format!("{folder}/model.safetensors");
        let settings = [&*format!("model.path={folder}"), "output.save_every=4"];
        exits(0, &mut case.finetune(&settings));
        case.unfinish();
        let mut bytes = case.read(&file);
        let (header, metadata) = SafeTensors::read_metadata(&bytes).unwrap();
        let (_, scales) = metadata.tensors().into_iter().find(|it| it.0.ends_with(end)).unwrap();
        bytes[8 + header + scales.data_offsets.0] ^= 1;
        case.write(&file, bytes);
        assert_refused(&mut case.resume(&settings), "weights", "");
    }
}

#[test]
fn the_copy_needs_room_on_the_disk() {
    let case = Case::new("quantized");
    let plan = |size| {
        case.write("pc.toml", format!("[[gpus]]\ncard = \"4090\"\n[nvme]\nsize = \"{size}\"\n"));
        let recipe = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/headline/qwen3-235b-a22b.toml");
        let mut command = case.rpipe(&["plan", recipe, "--json", "--machine", "pc.toml"]);
        command.args(["--set=model.quantize=nf4", "--set=data.max_length=128"]);
        command
    };
    assert_refused(&mut plan("60GiB"), "of disk", "remove model.quantize");
    let found: serde_json::Value = serde_json::from_str(&answers(&mut plan("1TB"))).unwrap();
    assert!(found["nvme_bytes"].as_u64() > Some(120 << 30));
}

#[test]
fn experts_that_bitsandbytes_left_alone_are_not_taken_for_packed() {
    let case = Case::new("quantized");
    let shape = std::fs::read("benches/shapes/qwen3-235b-a22b/config.json").unwrap();
    case.write("model/config.json", shape);
    for (version, share) in [("4.51.0", "99%"), ("5.0.0", " 3%")] {
        case.edit_json("model/config.json", |all| {
            all["transformers_version"] = version.into();
            all["quantization_config"] = json!({
                "quant_method": "bitsandbytes", "load_in_4bit": true, "bnb_4bit_quant_type": "nf4"
            });
        });
        let plan = answers(&mut case.rpipe(&["plan", "recipe.toml", "--machine", "1x4090"]));
        assert!(plan.contains(&format!("{share} of its weights are in nf4")), "{plan}");
    }
}
