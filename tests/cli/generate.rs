//! `rpipe generate`, on a model that says what a test tells it to.

use std::fs::{self, File};
use std::process::Command;

use rpipe_standin::StandIn;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::support::{Case, Tensors, answers, assert_refused, exits};

const CONTROL: [&str; 4] = ["<bos>", "<eos>", "<end>", "<reply>"];
const TEMPLATE: &str = "{{ bos_token }}{{ mood }}{% for m in messages %}[{{ m.role }} {{ m.content }}]\
                        {% endfor %}{% if add_generation_prompt %}<reply>{% endif %}";
const SIZE: usize = 128;

/// Letters, and then the bytes of `é`, of `😀`, and of the controls ESC, CSI and CR.
fn vocabulary() -> Vec<String> {
    let letters = ('!'..='~').chain("▁\n".chars()).map(String::from);
    let bytes = "é😀\u{1b}\u{9b}\r".bytes().map(|byte| format!("<0x{byte:02X}>"));
    CONTROL.map(String::from).into_iter().chain(letters).chain(bytes).collect()
}

fn id(token: &str) -> usize {
    vocabulary().iter().position(|known| known == token).unwrap()
}

/// Writes f32 values as f32, or as their top halves if `dtype` is bf16.
pub fn write_tensors(case: &Case, file: &str, dtype: Dtype, tensors: &Tensors) {
    let skip = if dtype == Dtype::BF16 { 2 } else { 0 };
    let encode = |value: &f64| (*value as f32).to_le_bytes().into_iter().skip(skip);
    let bytes: Vec<Vec<u8>> =
        tensors.values().map(|t| t.1.iter().flat_map(encode).collect()).collect();
    let views = (tensors.iter().zip(&bytes)).map(|((name, (shape, _)), bytes)| {
        (name, TensorView::new(dtype, shape.clone(), bytes).unwrap())
    });
    case.write(file, safetensors::serialize(views, None).unwrap());
}

/// A one-layer Llama in `model` that holds `tensors`, with ones for norms and zeros for the rest.
pub fn write_llama(
    case: &Case,
    [vocabulary, hidden, inner]: [usize; 3],
    dtype: Dtype,
    tensors: Tensors,
) {
    let config = json!({
        "model_type": "llama", "vocab_size": vocabulary, "hidden_size": hidden, "head_dim": 64,
        "intermediate_size": inner, "num_attention_heads": 1, "num_hidden_layers": 1,
        "max_position_embeddings": 300,
    });
    let layer = |name| format!("model.layers.0.{name}");
    let shapes = [
        ("lm_head".into(), vec![vocabulary, hidden]),
        ("model.embed_tokens".into(), vec![vocabulary, hidden]),
        ("model.norm".into(), vec![hidden]),
        (layer("input_layernorm"), vec![hidden]),
        (layer("post_attention_layernorm"), vec![hidden]),
        (layer("self_attn.q_proj"), vec![64, hidden]),
        (layer("self_attn.k_proj"), vec![64, hidden]),
        (layer("self_attn.v_proj"), vec![64, hidden]),
        (layer("self_attn.o_proj"), vec![hidden, 64]),
        (layer("mlp.gate_proj"), vec![inner, hidden]),
        (layer("mlp.up_proj"), vec![inner, hidden]),
        (layer("mlp.down_proj"), vec![hidden, inner]),
    ];
    let plain = shapes.map(|(name, shape)| {
        let values = vec![if shape.len() == 1 { 1.0 } else { 0.0 }; shape.iter().product()];
        (format!("{name}.weight"), (shape, values))
    });
    fs::remove_dir_all(case.path("model")).unwrap();
    case.write("model/config.json", config.to_string());
    write_tensors(
        case,
        "model/model.safetensors",
        dtype,
        &plain.into_iter().chain(tensors).collect(),
    );
}

/// A tokenizer like Llama 2's, and a template.
pub fn write_tokenizer(case: &Case) {
    let ids = vocabulary().into_iter().enumerate().map(|(id, token)| (token, json!(id)));
    let added = CONTROL.iter().enumerate().map(|(id, content)| {
        json!({ "id": id, "content": content, "special": true, "normalized": false,
                "single_word": false, "lstrip": false, "rstrip": false })
    });
    let piece = |kind: &str, id: &str| json!({ kind: { "id": id, "type_id": 0 } });
    let replace =
        |from, to| json!({ "type": "Replace", "pattern": { "String": from }, "content": to });
    let tokenizer = json!({
        "version": "1.0",
        "added_tokens": added.collect::<Value>(),
        "normalizer": replace(" ", "▁"),
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [piece("SpecialToken", "<bos>"), piece("Sequence", "A")],
            "pair": [piece("Sequence", "A"), piece("Sequence", "B")],
            "special_tokens": { "<bos>": { "id": "<bos>", "ids": [0], "tokens": ["<bos>"] } },
        },
        "decoder": { "type": "Sequence", "decoders": [
            replace("▁", " "), { "type": "ByteFallback" }, { "type": "Fuse" },
            { "type": "Strip", "content": " ", "start": 1, "stop": 0 },
        ] },
        "model": { "type": "BPE", "vocab": ids.collect::<Value>(), "merges": [], "byte_fallback": true },
    });
    case.write("model/tokenizer.json", tokenizer.to_string());
    let config = json!({ "bos_token": "<bos>", "eos_token": "<eos>", "chat_template": TEMPLATE });
    case.write("model/tokenizer_config.json", config.to_string());
}

/// A model that follows each token of `script` with the next. Spaces part them.
pub fn saying(script: &str) -> Case {
    let case = Case::new("llama3");
    let script = Vec::from_iter(script.split(' ').map(id));
    let mut embedding = vec![0.0; SIZE * SIZE];
    let mut head = vec![0.0; SIZE * SIZE];
    (0..SIZE).for_each(|token| embedding[token * SIZE + token] = 1.0);
    script.windows(2).for_each(|pair| head[pair[1] * SIZE + pair[0]] = 1.0);
    let tables = [("model.embed_tokens.weight", embedding), ("lm_head.weight", head)];
    let tables = tables.map(|(name, values)| (name.into(), (vec![SIZE; 2], values)));
    write_llama(&case, [SIZE, SIZE, 8], Dtype::F32, tables.into());
    write_tokenizer(&case);
    case
}

pub fn generate(case: &Case, model: &str, flags: &[&str]) -> Command {
    let mut command = case.rpipe(&["generate", model]);
    for default in [["--prompt", "Hi"], ["--device", "cpu"]] {
        command.args(default.iter().filter(|_| !flags.contains(&default[0])));
    }
    command.args(flags);
    command
}

pub fn as_json(mut command: Command) -> Value {
    serde_json::from_str(&answers(command.arg("--json"))).unwrap()
}

/// The text of a list of ids.
pub fn spelt(ids: &Value) -> String {
    let tokens = vocabulary();
    let ids = ids.as_array().unwrap().iter();
    ids.map(|id| tokens[id.as_u64().unwrap() as usize].replace('▁', " ")).collect()
}

pub fn prompt_of(command: Command) -> String {
    spelt(&as_json(command)["prompt_ids"])
}

/// Trains on the rows of ids for two steps, into `run`.
pub fn train(case: &Case, settings: &[&str]) {
    case.start_afresh();
    exits(0, &mut case.finetune(&[&["train.steps=2", "train.warmup_steps=0"], settings].concat()));
}

#[test]
fn it_stops_at_any_end_token_or_at_the_limit() {
    let case = saying("<reply> O K <end> ! <eos> ?");
    assert_eq!(answers(&mut generate(&case, "model", &[])), "OK<end>!\n");
    case.edit_json("model/config.json", |config| config["eos_token_id"] = id("!").into());
    assert_eq!(answers(&mut generate(&case, "model", &[])), "OK<end>\n");
    case.write(
        "model/generation_config.json",
        json!({ "eos_token_id": [99, id("<end>")] }).to_string(),
    );
    let answer = as_json(generate(&case, "model", &[]));
    assert_eq!((&answer["text"], &answer["complete"]), (&json!("OK"), &json!(true)));
    assert_eq!(answer["answer_ids"], json!(["O", "K", "<end>"].map(id)));

    let mut short = generate(&case, "model", &["--max-tokens", "1"]);
    assert!(answers(&mut short) == "O\n" && exits(0, &mut short).contains("cut off"));
    let endless = saying("i a b a");
    let long = "i".repeat(295);
    let mut command = generate(&endless, "model", &["--raw", "--prompt", &long]);
    assert!(answers(&mut command) == "abab\n" && exits(0, &mut command).contains("at most 4"));
}

#[test]
fn pieces_are_whole_characters_and_keep_their_spaces() {
    let case = saying("i ▁ <0xC3> <0xA9> <0xF0> <0x9F> <0x98> <0x80> x <eos>");
    let pieces = |max_tokens| {
        let mut options = rpipe::GenerateOptions::default();
        options.raw = true;
        options.max_tokens = max_tokens;
        options.device = Some("cpu".into());
        let generation = rpipe::generate(case.path("model"), "Hi", &options, |_| ()).unwrap();
        generation.map(Result::unwrap).collect::<Vec<_>>()
    };
    assert_eq!(pieces(20), [" ", "é", "😀", "x"]);
    assert_eq!(pieces(5), [" ", "é", "\u{fffd}\u{fffd}"]);
}

#[test]
fn the_model_cannot_send_a_terminal_commands() {
    let case = saying("<reply> <0x1B> [ 2 J <0xC2> <0x9B> H <0x0D> \n <eos>");
    assert_eq!(answers(&mut generate(&case, "model", &[])), "\\u001b[2J\\u009bH\\u000d\n\n");
    let line = answers(&mut generate(&case, "model", &["--json"]));
    assert!(!line.trim_end().contains(char::is_control), "{line:?}");
    assert_eq!(serde_json::from_str::<Value>(&line).unwrap()["text"], "\u{1b}[2J\u{9b}H\r\n");
}

#[test]
fn a_seed_repeats_a_draw_and_the_generation_config_gives_the_defaults() {
    let case = saying("<reply> a b a");
    let ids = |flags: &[&str]| {
        as_json(generate(&case, "model", &[flags, &["--max-tokens", "12"]].concat()))["answer_ids"]
            .take()
    };
    let greedy = ids(&[]);
    let hot = |seed| ids(&["--temperature", "9", "--seed", seed]);
    assert!(hot("1") == hot("1") && hot("1") != hot("2") && hot("1") != greedy);
    let mut unseeded = generate(&case, "model", &["--temperature", "9", "--max-tokens", "12"]);
    let output = unseeded.output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    let seed = stderr.split("--seed ").nth(1).unwrap().split([';', '\n']).next().unwrap();
    assert_eq!(answers(unseeded.args(["--seed", seed])).as_bytes(), output.stdout);

    case.write("model/generation_config.json", r#"{"temperature": 9, "top_k": 1}"#);
    assert!(ids(&[]) == greedy && hot("1") == greedy);
    assert_ne!(ids(&["--top-k", "0", "--seed", "1"]), greedy);
    assert_eq!(ids(&["--top-k", "0", "--top-p", "0.001"]), greedy);
}

#[test]
fn the_prompt_is_rendered_as_the_run_rendered_its_rows() {
    let case = saying("<reply> <eos>");
    assert_eq!(prompt_of(generate(&case, "model", &[])), "<bos>[user Hi]<reply>");
    case.write("own.jinja", TEMPLATE.replace('[', "("));
    train(
        &case,
        &["model.chat_template=own.jinja", "model.template_args.mood=glad", "data.system=Be"],
    );
    fs::remove_file(case.path("own.jinja")).unwrap();
    for model in ["run", "run/adapter"] {
        assert_eq!(prompt_of(generate(&case, model, &[])), "<bos>glad(system Be](user Hi]<reply>");
    }
    let with = |flags| prompt_of(generate(&case, "run", flags));
    assert_eq!(with(&["--system", "Do"]), "<bos>glad(system Do](user Hi]<reply>");
    assert_eq!(with(&["--system", "", "--prompt", "-x"]), "<bos>glad(user -x]<reply>");
    assert_eq!(with(&["--raw"]), "<bos>Hi");

    train(&case, &["model.chat_template=none", "data.system=Be", "output.dir=plain"]);
    case.write("prompt.txt", "a\r\nb\r\n");
    let mut piped = generate(&case, "plain", &["--prompt", "-"]);
    piped.stdin(File::open(case.path("prompt.txt")).unwrap());
    assert_eq!(prompt_of(piped), "<bos>Be\n\na\nb");
    let mut piped = generate(&case, "plain", &["--raw", "--prompt", "-"]);
    piped.stdin(File::open(case.path("prompt.txt")).unwrap());
    assert_eq!(prompt_of(piped), "<bos>a\nb\n");
}

#[test]
fn a_run_is_its_result_or_else_its_newest_checkpoint() {
    let case = Case::new("llama3");
    write_tokenizer(&case);
    let rate = ["train.learning_rate=0.1", "train.lr_schedule=constant"];
    train(
        &case,
        &[
            rate[0],
            rate[1],
            "train.steps=11",
            "output.save_every=1",
            "output.keep_checkpoints=3",
            "data.system=Be",
        ],
    );
    // Seeded draws tell checkpoints apart even where their likeliest tokens are the same.
    let drawn = ["--max-tokens", "12", "--temperature", "1", "--seed", "1"];
    let answer = |model, flags: &[&str]| as_json(generate(&case, model, &[flags, &drawn].concat()));
    let tuned = answer("run", &[]);
    let system = ["--system", "Be"];
    assert_ne!(answer("model", &system), tuned);
    fs::rename(case.path("run/adapter"), case.path("bare")).unwrap();
    assert_eq!(answer("bare", &[]), tuned);
    fs::remove_dir_all(case.path("run/checkpoints/step-11")).unwrap();

    let older = "run/checkpoints/step-9";
    let newer = "run/checkpoints/step-10";
    let older_answer = answer(older, &[]);
    let newer_answer = answer(newer, &[]);
    assert!(answer("run", &[]) == newer_answer && older_answer != newer_answer);
    case.write(
        &format!("{newer}/adapter_model.safetensors"),
        case.read("bare/adapter_model.safetensors"),
    );
    assert_refused(&mut generate(&case, newer, &[]), "is damaged", "another checkpoint");
    let stderr = exits(0, &mut generate(&case, "run", &["--max-tokens", "1"]));
    assert!(stderr.contains("step-10 is damaged") && stderr.contains("its checkpoint of step 9"));

    fs::rename(case.path("model"), case.path("moved")).unwrap();
    assert_refused(&mut generate(&case, "run", &[]), "does not exist", "--base");
    assert_eq!(answer("run", &["--base", "moved"]), older_answer);
    fs::remove_dir_all(case.path("run/checkpoints")).unwrap();
    assert_refused(&mut generate(&case, "run", &[]), "no result and no checkpoint", "finetune");
}

#[test]
fn a_full_fine_tune_needs_no_base() {
    let case = saying("<reply> O K <eos>");
    train(&case, &["train.method=full", "train.learning_rate=1e-6", "data.system=Be"]);
    fs::remove_dir_all(case.path("model")).unwrap();
    assert_eq!(answers(&mut generate(&case, "run", &[])), "OK\n");
    assert!(prompt_of(generate(&case, "run/model", &[])).contains("[system Be]"));
    assert_refused(&mut generate(&case, "run", &["--base", "start"]), "whole model", "leave out");
}

#[test]
fn a_gpu_is_checked_and_then_used_whatever_its_memory() {
    let case = saying("<reply> O K <eos>");
    let machine = StandIn::new().gpus(2);
    let on = |machine: &StandIn, flags: &[&str]| {
        let mut command = case.rpipe(&["generate", "model", "--prompt", "Hi", "--max-tokens", "5"]);
        machine.apply(command.args(flags));
        command
    };
    assert_eq!(answers(&mut on(&machine, &[])), "OK\n");
    assert!(machine.report().expect_clean().gpus[0].kernels.contains_key("attention_64"));
    let refusal = exits(2, &mut on(&machine, &["--vram", "64KiB"]));
    let least = refusal.split_once(" needs ").and_then(|(_, rest)| rest.split(' ').next());
    let mut small = on(&machine, &["--device", "cuda:1", "--vram", least.unwrap()]);
    let stderr = exits(0, &mut small);
    assert!(answers(&mut small) == "OK\n" && stderr.contains("KiB from RAM"), "{stderr}");
    assert!(machine.report().expect_clean().gpus[1].products > 10);
    assert_refused(&mut on(&machine, &["--precision", "f32"]), "not in f32", "--device cpu");
    assert_refused(&mut on(&machine, &["--device", "cuda:2"]), "no cuda:2", "--device");
    let faulty = StandIn::new().wrong_kernel("attention_64");
    assert_refused(&mut on(&faulty, &[]), "does not match the CPU in attention", "driver");
}

#[test]
fn bad_input_is_refused_with_its_cure() {
    let case = saying("<reply> <eos>");
    let long = "i".repeat(300);
    let refusals: [(&str, &[&str], &str, &str); 16] = [
        ("nothing", &[], "no folder \"nothing\"", "a hub name"),
        ("model/typo", &[], "no folder", "a hub name"),
        ("recipe.toml", &[], "is a file", "a run's folder"),
        (".", &[], "is not a run", "a run's folder"),
        ("start", &[], "not for this model", "--base"),
        ("start", &["--base", "full"], "has no config.json", "--base"),
        ("model", &["--prompt", &long], "context is 300", "shorten"),
        ("model", &["--max-tokens", "0"], "cannot be 0", "--max-tokens"),
        ("model", &["--temperature", "-1"], "cannot be -1", "--temperature"),
        ("model", &["--temperature", "nan"], "cannot be NaN", "--temperature"),
        ("model", &["--top-p", "0"], "cannot be 0", "--top-p"),
        ("model", &["--repetition-penalty", "0"], "cannot be 0", "--repetition-penalty"),
        ("model", &["--device", "gpu"], "not a device", "cuda:0"),
        ("model", &["--precision", "fp8"], "not a precision", "bf16"),
        ("model", &["--vram", "1KiB"], "there is 1KiB", "--max-tokens"),
        ("model", &["--ram", "much"], "not a size", "GiB"),
    ];
    for (model, flags, cause, cure) in refusals {
        assert_refused(&mut generate(&case, model, flags), cause, cure);
    }
    let refused = |cause, cure| assert_refused(&mut generate(&case, "model", &[]), cause, cure);
    case.write("model/chat_template.jinja", "{{ raise_exception('no users') }}");
    refused("no users", "--raw");
    case.write("model/chat_template.jinja", "");
    refused("no tokens", "--prompt");
    case.write("model/generation_config.json", r#"{"eos_token_id": "<eos>"}"#);
    refused("eos_token_id is", "a list of ids");
    fs::remove_file(case.path("model/tokenizer.json")).unwrap();
    refused("has no tokenizer.json", "copy");
}
