//! The ready-made recipes in `recipes/`, each planned for the machine that it names.

use std::fs;

use serde_json::Value;

use crate::support::{Case, answers};

#[test]
fn each_fits_its_machine_and_keeps_the_cards_busy() {
    let case = Case::new("mistral");
    let mut planned = 0;
    for path in fs::read_dir("recipes").unwrap().map(|entry| entry.unwrap().path()) {
        let name = path.file_name().unwrap().to_str().unwrap();
        if !name.ends_with(".toml") || ["Cargo.toml", "example.toml"].contains(&name) {
            continue;
        }
        let text = fs::read_to_string(&path).unwrap();
        case.write(name, &text);
        let advised = text.lines().find_map(|line| line.strip_prefix("#   rpipe ")).expect(name);
        let words = Vec::from_iter(advised.split(' '));
        assert_eq!(words[..3], ["plan", name, "--machine"]);

        // The hub is out of reach, so the model's dimensions stand in for it.
        let recipe: toml::Table = text.parse().unwrap();
        let model = recipe["model"]["path"].as_str().unwrap().to_lowercase();
        let shape = model.split_once('/').unwrap().1.trim_end_matches("-instruct");
        let method = recipe["train"]["method"].as_str().unwrap();
        assert_eq!(name, format!("{shape}-{method}-{}.toml", words[3]));
        let shape = format!("model.path={}/benches/shapes/{shape}", env!("CARGO_MANIFEST_DIR"));
        let mut command = case.rpipe(&words);
        for setting in [&shape, "data.train=random", "train.steps=100"] {
            command.args(["--set", setting]);
        }
        let output = command.arg("--json").output().unwrap();
        let warnings = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && warnings.is_empty(), "{name}: {warnings}");

        let plan: Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!(plan["bottleneck"], "compute", "{name}");
        if plan["nvme_bytes"] != 0 {
            assert!(text.contains("100 GiB free") && plan["nvme_bytes"].as_u64() < Some(100 << 30));
        }
        planned += 1;
    }
    assert!(planned >= 16);
}

#[test]
fn lora_on_qwen3_5s_large_models_fits_3_gib_of_vram_and_12_of_ram() {
    assert_lora_fits(["qwen3.5-27b", "qwen3.5-35b-a3b"], 3, 12);
}

#[test]
fn lora_on_the_mixtures_of_gemma_4_and_qwen4_fits_4_gib_of_vram_and_16_of_ram() {
    assert_lora_fits(["gemma-4-26b-a4b-it", "qwen4-35b-a3b"], 4, 16);
}

fn assert_lora_fits(shapes: [&str; 2], vram_gib: u64, ram_gib: u64) {
    let case = Case::new("mistral");
    for shape in shapes {
        let recipe = format!(
            r#"
            model.path = "{}/benches/shapes/{shape}"
            data = {{ train = "random", max_length = 2048 }}
            train.steps = 100
            hardware = {{ vram = "{vram_gib}GiB", ram = "{ram_gib}GiB" }}
            "#,
            env!("CARGO_MANIFEST_DIR")
        );
        case.write("small.toml", &recipe);
        let mut command = case.rpipe(&["plan", "small.toml", "--machine", "1x3060", "--json"]);
        let plan: Value = serde_json::from_str(&answers(&mut command)).unwrap();
        assert!(plan["vram_bytes"].as_u64().unwrap() <= vram_gib << 30, "{plan}");
        assert!(plan["ram_bytes"].as_u64().unwrap() <= ram_gib << 30, "{plan}");
    }
}
