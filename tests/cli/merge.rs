//! `rpipe merge`.

use std::fs;
use std::process::Command;

use rpipe_devices::random;
use safetensors::{Dtype, SafeTensors};
use serde_json::{Value, json};

use crate::decoding::{FAMILIES, Subject, difference};
use crate::generate::{train, write_llama, write_tensors, write_tokenizer};
use crate::saves;
use crate::support::{Case, Tensors, answers, assert_refused, exits, in_shell};

const ADAPTER: &str = "start/adapter_model.safetensors";
const MERGED: &str = "out/model.safetensors";
const TABLES: [&str; 2] = ["lm_head.weight", "model.embed_tokens.weight"];

/// A shape, and values.
type Tensor = (Vec<usize>, Vec<f64>);

fn merge(case: &Case, run: &str) -> Command {
    case.rpipe(&["merge", run, "--out", "out"])
}

fn json(case: &Case, file: &str) -> Value {
    serde_json::from_slice(&case.read(file)).unwrap()
}

fn entries(case: &Case, folder: &str) -> Vec<String> {
    let names = fs::read_dir(case.path(folder)).unwrap().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    names
}

/// The names, types and shapes in a folder's files.
fn layout(case: &Case, folder: &str) -> Vec<(String, Dtype, Vec<usize>)> {
    let mut all = Vec::new();
    for file in entries(case, folder).iter().filter(|name| name.ends_with(".safetensors")) {
        let bytes = case.read(&format!("{folder}/{file}"));
        let tensors = SafeTensors::deserialize(&bytes).unwrap().tensors().into_iter();
        all.extend(tensors.map(|(name, view)| (name, view.dtype(), view.shape().to_vec())));
    }
    all.sort();
    all
}

/// How far the merged model's logits are from the adapter's, and how far the base model's are.
fn errors(case: &Case) -> [f32; 2] {
    let adapted = Subject::of(case);
    let plain = |model| Subject { model, adapter: None, ..adapted }.logits(40, 0);
    ["out", "model"].map(|model| difference(&plain(model), &adapted.logits(40, 0)))
}

/// Small whole numbers over `scale`, whose sums and products are exact.
pub fn seeded(seed: u64, shape: [usize; 2], scale: f64) -> Tensor {
    let value = |at| ((random::bits(seed, at) % 15) as f64 - 7.0) / scale;
    (shape.into(), (0..(shape[0] * shape[1]) as u64).map(value).collect())
}

/// An adapter in `start`, with a scale of 2, from each module's A and B.
fn write_adapter<const N: usize>(case: &Case, rank: usize, modules: [(&str, [Tensor; 2]); N]) {
    let tensors = modules.into_iter().flat_map(|(module, [a, b])| {
        let name =
            |part| format!("base_model.model.model.layers.0.mlp.{module}.lora_{part}.weight");
        [(name('A'), a), (name('B'), b)]
    });
    write_tensors(case, ADAPTER, Dtype::F32, &tensors.collect());
    case.edit_json("start/adapter_config.json", |config| {
        config["r"] = rank.into();
        config["lora_alpha"] = (2 * rank).into();
    });
}

#[test]
fn each_family_keeps_its_names_and_types_and_gives_the_adapters_logits() {
    for name in FAMILIES {
        let case = Case::new(name);
        assert_eq!(answers(&mut merge(&case, "start")), "out\n");
        assert_eq!(layout(&case, "out"), layout(&case, "model"));
        assert_eq!(json(&case, "out/config.json"), json(&case, "model/config.json"));
        let limit = match layout(&case, "out")[0].1 {
            Dtype::F32 => 1e-5,
            Dtype::F16 => 2e-3,
            _ => 2e-2,
        };
        let [merged, base] = errors(&case);
        assert!(merged < limit && base > 5.0 * limit, "{name}: {merged} and {base}");
    }
}

/// The recorded adapters have PEFT's configs. This one has rpipe's own.
#[test]
fn each_family_reads_back_a_new_adapter_on_its_default_targets() {
    for name in FAMILIES {
        let case = Case::new(name);
        case.start_afresh();
        exits(0, &mut case.finetune(&["train.steps=1"]));
        exits(0, &mut merge(&case, "run"));
        let config = json(&case, "run/adapter/adapter_config.json");
        for parameter in config["target_parameters"].as_array().into_iter().flatten() {
            assert!(parameter.as_str().unwrap().ends_with("_proj"), "{name}: {parameter}");
        }
    }
}

/// Between 1 and 2, bf16's values are 2⁻⁷ apart.
#[test]
fn merging_into_bf16_adds_in_f32_and_keeps_small_updates_on_average() {
    const WIDTH: usize = 4096;
    let case = Case::new("llama3");
    let step = 2f64.powi(-7);
    let name = "model.layers.0.mlp.up_proj.weight";
    let ones = (vec![3, WIDTH], vec![1.0; 3 * WIDTH]);
    write_llama(&case, [4, WIDTH, 3], Dtype::BF16, [(name.into(), ones)].into());
    let updates = [
        // The nearest bf16 is where it began.
        [0.125 * step, 0.125 * step],
        // As bf16, the two would cancel.
        [64.0 + 3.0 * step, -64.0],
        [0.0, 0.0],
    ];
    let a = (vec![2, WIDTH], vec![0.5; 2 * WIDTH]);
    write_adapter(&case, 2, [("up_proj", [a, (vec![3, 2], updates.concat())])]);
    exits(0, &mut merge(&case, "start"));
    let merged = &case.tensors(MERGED)[name].1;
    let [small, exact, unchanged] = merged.as_chunks::<WIDTH>().0 else { panic!() };
    let kept = (small.iter().sum::<f64>() / WIDTH as f64 - 1.0) / (0.25 * step);
    assert!(
        (kept - 1.0).abs() < 0.1 && small.iter().all(|it| [1.0, 1.0 + step].contains(it)),
        "{kept}"
    );
    assert!(*exact == [1.0 + 3.0 * step; WIDTH] && *unchanged == [1.0; WIDTH]);

    exits(0, &mut case.rpipe(&["merge", "start", "--out", "wide", "--dtype", "f32"]));
    assert_eq!(case.tensors("wide/model.safetensors")[name].1[0], 1.0 + 0.25 * step);
    let mut command = case.rpipe(&["merge", "start", "--out", "odd", "--dtype", "int8"]);
    assert_refused(&mut command, "not a type to save in", "bf16");
}

#[test]
fn a_stopped_merge_leaves_nothing_and_the_next_clears_away_a_killed_one() {
    let case = Case::new("mistral");
    let before = entries(&case, ".");
    let mut options = rpipe::MergeOptions::default();
    options.base = Some(case.path("model"));
    let stopped = rpipe::merge(case.path("start"), case.path("out"), &options, |event| {
        if matches!(event, rpipe::Event::Merging { done: 1.., .. }) {
            assert!(entries(&case, ".").len() > before.len());
            options.stop.stop();
        }
    });
    assert!(stopped.unwrap_err().to_string().contains("stopped"));
    assert_eq!(entries(&case, "."), before);

    let signalled =
        saves::with_fault(&case, &mut merge(&case, "start"), ".", 2, Some(libc::SIGINT)).0;
    assert_eq!(signalled.status.code(), Some(130), "{signalled:?}");
    assert_eq!(entries(&case, "."), before);

    saves::with_fault(&case, &mut merge(&case, "start"), ".", 4, Some(libc::SIGKILL));
    assert!(entries(&case, ".").iter().any(|name| name.contains("saving")));
    exits(0, &mut merge(&case, "start"));
    assert_eq!(entries(&case, ".").len(), before.len() + 1);
}

/// A tile is 2²⁰ values. These matrices have more rows than that, and longer rows.
#[test]
fn tensors_larger_than_a_tile_are_merged_exactly() {
    let case = Case::new("llama3");
    let long = (1 << 20) + 5;
    let shapes = [("up_proj", [long, 1]), ("down_proj", [1, long])];
    let name = |module| format!("model.layers.0.mlp.{module}.weight");
    let base: Tensors = shapes.map(|(module, shape)| (name(module), seeded(1, shape, 4.0))).into();
    write_llama(&case, [4, 1, long], Dtype::F32, base.clone());
    let modules =
        shapes.map(|(m, [rows, cols])| (m, [seeded(2, [2, cols], 8.0), seeded(3, [rows, 2], 2.0)]));
    write_adapter(&case, 2, modules.clone());
    exits(0, &mut merge(&case, "start"));
    let merged = case.tensors(MERGED);
    for (module, [(_, a), (_, b)]) in modules {
        let (shape, weights) = &base[&name(module)];
        let expected = weights.iter().enumerate().map(|(at, weight)| {
            let row = at / shape[1];
            let col = at % shape[1];
            weight + 2.0 * (b[2 * row] * a[col] + b[2 * row + 1] * a[shape[1] + col])
        });
        assert!(expected.eq(merged[&name(module)].1.iter().copied()), "{module}");
    }
}

#[test]
fn whole_tables_replace_the_bases_and_untie_them_unless_they_are_one() {
    // For the head and the embedding: the seed of the adapter's own, if it has one.
    for seeds in [[Some(1), Some(1)], [Some(1), Some(2)], [Some(1), None], [None, Some(2)]] {
        let case = Case::new("qwen2");
        let mut tensors = case.tensors(ADAPTER);
        let base = case.tensors("model/model.safetensors");
        let tables = seeds.map(|seed| seed.map(|seed| seeded(seed, [103, 42], 16.0)));
        for (name, table) in TABLES.iter().zip(&tables) {
            tensors.extend(table.clone().map(|table| (format!("base_model.model.{name}"), table)));
        }
        write_tensors(&case, ADAPTER, Dtype::F32, &tensors);
        case.edit_json("start/adapter_config.json", |config| {
            let modules = ["lm_head", "embed_tokens"].into_iter().zip(seeds);
            config["modules_to_save"] =
                modules.filter_map(|(name, seed)| seed.and(Some(name))).collect();
        });
        exits(0, &mut merge(&case, "start"));

        let merged = case.tensors(MERGED);
        let tied = seeds[0] == seeds[1];
        let [head, embedding] = tables.map(|table| table.unwrap_or(base[TABLES[1]].clone()));
        assert_eq!(json(&case, "out/config.json")["tie_word_embeddings"], tied);
        assert!(
            merged.get(TABLES[0]) == (!tied).then_some(&head) && merged[TABLES[1]] == embedding
        );
        assert!(errors(&case)[0] < 1e-5, "generation uses the same tables: {seeds:?}");
    }
}

#[test]
fn the_runs_tokenizer_template_and_end_tokens_go_with_it() {
    let case = Case::new("llama3");
    write_tokenizer(&case);
    case.write("model/generation_config.json", r#"{"eos_token_id": 2, "top_p": 0.9}"#);
    case.write("own.jinja", "{{ messages[0].content }}<reply>");
    train(&case, &["model.chat_template=own.jinja"]);
    exits(0, &mut merge(&case, "run"));
    assert_eq!(case.read("out/chat_template.jinja"), case.read("own.jinja"));
    assert_eq!(case.read("out/tokenizer.json"), case.read("model/tokenizer.json"));
    assert!(json(&case, "out/tokenizer_config.json").get("chat_template").is_none());
    let expected = json!({ "eos_token_id": [2, 1], "top_p": 0.9 });
    assert_eq!(json(&case, "out/generation_config.json"), expected);
}

#[test]
fn a_refused_or_failed_merge_leaves_nothing() {
    let case = Case::new("mistral");
    let before = entries(&case, ".");
    assert_refused(&mut merge(&case, "model"), "no adapter to merge", "as it is");
    for (out, cause) in
        [("model", "already holds files"), ("recipe.toml", "cannot be a new folder")]
    {
        assert_refused(&mut case.rpipe(&["merge", "start", "--out", out]), cause, "--out");
    }
    assert_refused(merge(&case, "start").args(["--base", "typo"]), "no folder", "--base");
    let other = Case::new("llama3");
    assert_refused(
        merge(&case, "start").arg("--base").arg(other.path("model")),
        "is needed",
        "--base",
    );

    let limited = "trap '' XFSZ; ulimit -f 8; exec \"$@\"";
    assert!(exits(1, &mut in_shell(limited, &merge(&case, "start"))).contains("cannot write"));
    let mut tensors = case.tensors(ADAPTER);
    tensors.last_entry().unwrap().get_mut().1[0] = f64::NAN;
    write_tensors(&case, ADAPTER, Dtype::F32, &tensors);
    assert_refused(&mut merge(&case, "start"), "not finite", "earlier checkpoint");
    case.edit_json("start/adapter_config.json", |config| config["use_qalora"] = true.into());
    assert_refused(&mut merge(&case, "start"), "use_qalora", "plain LoRA");
    case.edit_json("start/adapter_config.json", |config| {
        config["base_model_name_or_path"] = json!(null)
    });
    assert_refused(&mut merge(&case, "start"), "names no base model", "--base");
    assert_eq!(entries(&case, "."), before);
}

/// The checkpoint's file is a hole, which takes no room.
#[test]
fn a_model_that_the_disk_could_not_hold_is_refused_first() {
    let case = Case::new("llama3");
    let free = rpipe_offload::free_space(&case.path("")).unwrap() as usize;
    let vocabulary = 1 << 24;
    let hidden = free / (4 << 24) + 1;
    write_llama(&case, [1, hidden, 1], Dtype::F32, Tensors::new());
    write_adapter(&case, 1, [("up_proj", [seeded(1, [1, hidden], 1.0), seeded(2, [1, 1], 1.0)])]);
    case.edit_json("model/config.json", |config| config["vocab_size"] = vocabulary.into());
    let mut header = json!({});
    let mut end = 0;
    for (name, _, mut shape) in layout(&case, "model") {
        shape[0] = if TABLES.contains(&&*name) { vocabulary } else { shape[0] };
        let offsets = [end, end + 4 * shape.iter().product::<usize>()];
        header[name] = json!({ "dtype": "F32", "shape": shape, "data_offsets": offsets });
        end = offsets[1];
    }
    let header = header.to_string().into_bytes();
    case.write("model/model.safetensors", [&header.len().to_le_bytes()[..], &header].concat());
    let file = fs::File::options().write(true).open(case.path("model/model.safetensors"));
    file.unwrap().set_len((8 + header.len() + end) as u64).unwrap();
    assert_refused(&mut merge(&case, "start"), "the merged model needs", "another disk");
}
