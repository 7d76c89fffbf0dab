//! `rpipe plan`, and the benchmark kit's recipes.

use std::fs;
use std::process::Command;

use rpipe_standin::StandIn;
use serde_json::Value;

use crate::support::{Case, NVME, WEIGHTS, answers, assert_refused, assert_svg, exits};

const GIB: f64 = (1 << 30) as f64;

fn command(case: &Case, recipe: &str, flags: &[&str], settings: &[&str]) -> Command {
    let mut command = case.rpipe(&[&["plan", recipe], flags].concat());
    command.args(settings.iter().flat_map(|setting| ["--set", setting]));
    command
}

fn kit(job: &str) -> String {
    format!("{}/benches/8x4090/{job}.toml", env!("CARGO_MANIFEST_DIR"))
}

/// The plan of a full fine-tune of Llama-3.1-8B's shape.
fn llama(machine: &str, settings: &[&str]) -> Value {
    let case = Case::new("mistral");
    case.write(
        "narrow.toml",
        "[[gpus]]\ncard = '4090'\nlink_gb_per_second = 6\n[host]\nram = '192GiB'",
    );
    case.write("small-disk.toml", "[[gpus]]\ncard = '4090'\n[nvme]\nsize = '130GB'");
    for card in ["3060", "3090"] {
        let text =
            format!("[[gpus]]\ncard = '4090'\n[[gpus]]\ncard = '{card}'\nlink_gb_per_second = 6");
        case.write(&format!("with-{card}.toml"), text);
    }
    let mut command =
        command(&case, &kit("llama-3.1-8b"), &["--json", "--machine", machine], settings);
    serde_json::from_str(&answers(&mut command)).unwrap()
}

fn number(plan: &Value, key: &str) -> f64 {
    plan[key].as_f64().unwrap()
}

#[test]
fn a_profile_needs_config_json_alone_and_its_figures_follow_from_the_model() {
    let one = llama("1x4090", &[]);
    let eight = llama("8x4090", &[]);
    assert_eq!((&one["rates"], &one["bottleneck"]), (&"estimated".into(), &"compute".into()));
    assert!(number(&one, "vram_bytes") <= 23.0 * GIB && number(&one, "nvme_bytes") == 0.0);
    assert!((16.0 * 8.03e9..128.0 * GIB).contains(&number(&one, "ram_bytes")));
    // 140 TFLOP/s, and 6 to 9 flops for each of the 7.5 billion weights in products.
    let speed = number(&one, "tokens_per_second");
    assert!((140e12 / 9.0 / 7.5e9..140e12 / 6.0 / 7.5e9).contains(&speed), "{speed}");
    assert!((number(&one, "total_seconds") * speed / (15.0 * 256.0 * 2048.0) - 1.0).abs() < 1e-9);
    assert!((6.5..8.5).contains(&(number(&eight, "tokens_per_second") / speed)));
}

/// The speed-up of that change, if it is among the advice.
fn advised(plan: &Value, change: &str) -> Option<f64> {
    let all = plan["all_advice"].as_array().unwrap();
    all.iter().find(|advice| advice["change"] == change).map(|advice| number(advice, "speedup"))
}

#[test]
fn the_recipes_caps_hold_and_the_advice_is_what_would_help() {
    let small = ["train.batch_size=8", "hardware.ram=32GiB", "hardware.vram=10GiB"];
    let plan = llama("1x4090", &small);
    assert!(number(&plan, "vram_bytes") <= 10.0 * GIB && number(&plan, "ram_bytes") <= 32.0 * GIB);
    assert!(number(&plan, "step_write_bytes") > 10.0 * 8e9 && number(&plan, "nvme_bytes") > 90e9);
    assert_eq!(plan["bottleneck"], "disk");
    let roomy = llama("1x4090", &[small[0], "hardware.ram=1TiB", small[2]]);
    let gain = number(&roomy, "tokens_per_second") / number(&plan, "tokens_per_second");
    assert!((gain / advised(&plan, "more_ram").unwrap() - 1.0).abs() < 0.01, "{gain}");

    let tiny =
        llama("1x4090", &["train.batch_size=1", "train.update=delayed", "hardware.ram=1TiB"]);
    assert!(advised(&tiny, "larger_batch").is_some());
    let mistuned = llama("1x4090", &["hardware.micro_batch_tokens=2048", "hardware.round_size=1"]);
    assert!(advised(&mistuned, "sizes").is_some());
    let fastest = ["train.method=lora", "train.precision=int8"];
    assert_eq!(llama("1x4090", &fastest)["advice"], Value::Null);
}

#[test]
fn nf4_is_advised_with_its_cost_where_the_disk_sets_the_pace() {
    let starved = [
        "train.method=lora",
        "train.batch_size=1",
        "data.max_length=256",
        "hardware.ram=6GiB",
        "hardware.vram=6GiB",
    ];
    let plan = llama("1x4090", &starved);
    let advice = &plan["advice"];
    assert_eq!(advice["text"], r#"model.quantize = "nf4""#, "{plan}");
    let quantized = llama("1x4090", &[&starved[..], &["model.quantize=nf4"]].concat());
    let gain = number(&quantized, "tokens_per_second") / number(&plan, "tokens_per_second");
    assert!(gain > 4.0 && (gain / number(advice, "speedup") - 1.0).abs() < 0.01, "{gain}");
    assert!(advice["accuracy"].as_str().unwrap().contains("held-out loss"));
    let in_int8 = llama("1x4090", &[&starved[..], &["train.precision=int8"]].concat());
    let swap = r#"train.precision = "bf16" and model.quantize = "nf4""#;
    assert!(
        in_int8["all_advice"].as_array().unwrap().iter().any(|it| it["text"] == swap),
        "{in_int8}"
    );
}

#[test]
fn a_mixtures_micro_batch_is_one_tile_of_its_experts() {
    let shape = format!("model.path={}/benches/shapes/qwen3-30b-a3b", env!("CARGO_MANIFEST_DIR"));
    assert_eq!(llama("1x4090", &[&shape, "train.method=lora"])["micro_batch_tokens"], 4096);
}

#[test]
fn a_larger_batch_is_advised_only_as_far_as_it_leaves_50_steps() {
    let case = Case::new("mistral");
    let shape = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/shapes/llama-3.1-8b");
    let recipe = format!(
        r#"model = {{ path = "{shape}", weights = "random" }}
        data.train = "many.jsonl"
        train = {{ method = "full", update = "delayed", batch_size = 1 }}
        hardware.ram = "1TiB""#
    );
    case.write("epochs.toml", recipe);
    for (rows, batch_size) in [(99, None), (150, Some(3)), (900, Some(4))] {
        case.write("many.jsonl", "{\"input_ids\": [1, 2, 3, 4]}\n".repeat(rows));
        let plan = answers(&mut case.rpipe(&["plan", "epochs.toml", "--machine", "1x4090"]));
        let advised =
            plan.split_once("train.batch_size = ").map(|(_, rest)| rest[..1].parse().unwrap());
        assert_eq!(advised, batch_size, "{plan}");
        assert!(!plan.contains("times the rows"), "{plan}");
    }
    let fixed = ["plan", "epochs.toml", "--machine", "1x4090", "--set=train.steps=10"];
    let plan = answers(&mut case.rpipe(&fixed));
    assert!(plan.contains("= 4, per token; the same steps then take 4 times the rows"), "{plan}");
}

#[test]
fn a_slower_card_gets_less_and_never_holds_a_faster_one_back() {
    for method in ["train.method=lora", "train.method=full"] {
        let alone = number(&llama("1x4090", &[method]), "tokens_per_second");
        for (machine, gain, share) in
            [("with-3090.toml", 1.15, 0.2..0.4), ("with-3060.toml", 0.97, 0.0..0.2)]
        {
            let pair = llama(machine, &[method]);
            assert!(number(&pair, "tokens_per_second") > gain * alone, "{alone}: {pair}");
            assert!(share.contains(&number(&pair["workers"][1], "work_share")), "{pair}");
        }
    }
}

#[test]
fn cards_that_a_small_batch_cannot_use_are_idle_and_cost_nothing() {
    let [one, four] = ["1x4090", "4x4090"]
        .map(|machine| llama(machine, &["train.method=lora", "train.batch_size=1"]));
    assert!(
        number(&four, "tokens_per_second") > 0.95 * number(&one, "tokens_per_second"),
        "{four}"
    );
    assert!(
        number(&four["time_shares"], "compute") < 0.4 && advised(&four, "larger_batch").is_some()
    );
}

#[test]
fn a_narrow_slot_gets_larger_rounds_and_loses_little() {
    let narrow = llama("narrow.toml", &[]);
    let wide = llama("1x4090", &[]);
    assert!(number(&narrow, "round_size") > number(&wide, "round_size"));
    assert!(
        number(&narrow, "tokens_per_second") > 0.75 * number(&wide, "tokens_per_second"),
        "{narrow}"
    );
}

#[test]
fn a_small_disk_gets_a_plan_that_spills_less() {
    let settings = ["hardware.ram=16GiB", "train.batch_size=512"];
    let [ample, small] = ["1x4090", "small-disk.toml"].map(|machine| llama(machine, &settings));
    assert!(
        number(&ample, "nvme_bytes") > 130e9 && number(&small, "nvme_bytes") <= 130e9,
        "{ample}"
    );
}

#[test]
fn text_is_planned_for_without_a_tokenizer_and_the_schedule_is_drawn() {
    let case = Case::new("mistral");
    case.write("rows.jsonl", format!("{{\"text\": \"{}\"}}\n", "four".repeat(100)).repeat(40));
    let flags = ["--machine", "2x5090", "--svg", "plan.svg"];
    let mut plan = command(&case, &kit("qwen3-1.7b"), &flags, &["data.train=rows.jsonl"]);
    assert!(exits(0, &mut plan).contains("estimated"));
    let text = answers(&mut plan);
    assert!(
        text.contains("40 examples, 4000 tokens") && text.contains("not measurements"),
        "{text}"
    );
    assert!(assert_svg(&case.read("plan.svg")).contains(">worker 1<"));
    assert!(!case.path("runs").exists());
}

#[test]
fn a_card_keeps_room_for_the_page_tables_of_pinned_weights() {
    let case = Case::new("mistral");
    let machine = StandIn::new().memory((512 + 200) << 20);
    let mut here = command(&case, &kit("qwen3-32b"), &[], &["hardware.ram=1GiB"]);
    machine.apply(&mut here);
    // The card gives 199 whole MiB. No more is pinned than the cap, for which 16 MiB are left.
    let stderr = exits(2, &mut here);
    assert!(stderr.contains("its budget is 183MiB"), "{stderr}");

    // 438 GiB of weights in bf16 need 876 MiB of each card.
    case.write("large.toml", "[[gpus]]\ncard = '4090'\n[host]\nram = '1TiB'\n");
    let flags = ["--json", "--machine", "large.toml"];
    let plan = answers(&mut command(&case, &kit("qwen3-235b-a22b"), &flags, &[]));
    let vram = number(&serde_json::from_str(&plan).unwrap(), "vram_bytes") / GIB;
    assert!(vram <= 23.0 - 876.0 / 1024.0, "{vram}");
}

#[test]
fn a_wrong_machine_or_a_job_too_large_for_it_is_refused() {
    let case = Case::new("mistral");
    case.write("bad.toml", "[[gpus]]\ncard = '4090'\ncuont = 2\n");
    case.write("tiny.toml", "[[gpus]]\ncard = '4090'\nvram = '2GiB'\n");
    case.write("forgetful.toml", "[[gpus]]\ncard = '4090'\n[host]\nram = '1GiB'\n");
    case.write("small.toml", "[[gpus]]\ncard = '4090'\n[nvme]\nsize = '100GB'\n");
    for (machine, cause, cure) in [
        ("9x4090", "neither a built-in machine nor a file", "4090"),
        ("bad.toml", "bad.toml:3", "count"),
        ("small.toml", "the machine's NVMe has 93.1GiB free", "set nvme.size to"),
        ("tiny.toml", "its budget is 896MiB", "describe a card that has"),
        ("forgetful.toml", "1GiB is free", "give the machine"),
    ] {
        assert_refused(
            &mut command(&case, &kit("qwen3-32b"), &["--machine", machine], &[]),
            cause,
            cure,
        );
    }
}

/// Calibration is off in the other tests, so that no timing decides what they cover.
fn calibrated(mut command: Command, case: &Case) -> Command {
    command.env_remove("RPIPE_CALIBRATION").env("XDG_CACHE_HOME", case.path("cache"));
    command
}

#[test]
fn finetune_prints_the_plan_and_one_calibration_serves_both_and_changes_no_byte() {
    let case = Case::new("mistral");
    let settings = [
        NVME[0],
        NVME[1],
        r#"hardware.devices=["cpu", "cpu"]"#,
        "hardware.vram=8MiB",
        "hardware.ram=1GiB",
    ];
    let plan = answers(&mut calibrated(command(&case, "recipe.toml", &[], &settings), &case));
    let kept = || {
        let entries = fs::read_dir(case.path("cache/rpipe/calibration")).unwrap();
        Vec::from_iter(entries.map(|entry| fs::read(entry.unwrap().path()).unwrap()))
    };
    let first = kept();
    // The links and the disk, and the passes and the optimizer in f32, bf16 and any other format that may help.
    assert!(plan.contains("from a short timing") && first.len() >= 6, "{plan}");

    let stderr = exits(0, &mut calibrated(case.finetune(&settings), &case));
    let short = plan.lines().skip(1).take_while(|line| !line.contains("a step takes"));
    assert!(stderr.contains(&Vec::from_iter(short).join("\n")), "{plan}\n{stderr}");
    assert!(kept() == first && stderr.contains(" in a short matmul timing"), "{stderr}");
    assert!(
        case.lines("run/metrics.jsonl")
            .iter()
            .all(|line| line["matrix_share"].as_f64() > Some(0.0))
    );
    exits(0, &mut case.finetune(&[&settings[..], &["output.dir=nominal"]].concat()));
    assert!(case.read(&format!("run/{WEIGHTS}")) == case.read(&format!("nominal/{WEIGHTS}")));
}

#[test]
fn gpus_are_calibrated_within_the_drivers_rules() {
    let case = Case::full("mistral");
    let machine = StandIn::new().gpus(2);
    let mut plan = calibrated(command(&case, "recipe.toml", &["--json"], &[]), &case);
    machine.apply(&mut plan);
    let plan: Value = serde_json::from_str(&answers(&mut plan)).unwrap();
    assert!(plan["rates"] == "calibrated" && number(&plan, "tokens_per_second") > 0.0);
    assert!(machine.report().expect_clean().gpus.iter().all(|gpu| gpu.products > 10));
}

/// At nominal rates bf16 multiplies no faster, so here it gains only by recomputing less.
#[test]
fn bf16_is_advised_on_the_cpu_where_it_is_faster() {
    let case = Case::new("mistral");
    let shape = format!("model.path={}/benches/shapes/smollm2-135m", env!("CARGO_MANIFEST_DIR"));
    let job = [
        &shape,
        "data.max_length=1024",
        "train.method=lora",
        "train.batch_size=16",
        "hardware.devices=['cpu']",
        "hardware.placement=nvme",
        "hardware.offload_dir=scratch",
        "hardware.micro_batch_tokens=1024",
    ];
    let plan = |settings: &[&str]| -> Value {
        let settings = [&job, settings].concat();
        serde_json::from_str(&answers(&mut command(
            &case,
            &kit("qwen3-1.7b"),
            &["--json"],
            &settings,
        )))
        .unwrap()
    };
    let in_f32 = plan(&["hardware.vram=600MiB"]);
    let in_bf16 = plan(&["hardware.vram=600MiB", "train.precision=bf16"]);
    assert!(advised(&in_f32, "bf16").is_some());
    let gain = number(&in_bf16, "tokens_per_second") / number(&in_f32, "tokens_per_second");
    assert!((gain / advised(&in_f32, "bf16").unwrap() - 1.0).abs() < 0.01, "{gain}");
    assert!(advised(&in_bf16, "bf16").is_none());
    assert!(advised(&plan(&["hardware.vram=3GiB"]), "bf16").is_none());
}
