//! `rpipe export`. `tests/reference/check_gguf.py` runs each family's file in llama.cpp.

use std::collections::BTreeMap;
use std::process::Command;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value, json};

use crate::generate::{train, write_llama, write_tokenizer};
use crate::merge::seeded;
use crate::support::{Case, Tensors, answers, assert_refused, exits, floats};

const HEAD_DIM: usize = 64;
/// llama.cpp's names and transformers', with the shapes.
const MATRICES: [(&str, &str, [usize; 2]); 9] = [
    ("token_embd", "model.embed_tokens", [128, 32]),
    ("output", "lm_head", [128, 32]),
    ("blk.0.attn_q", "model.layers.0.self_attn.q_proj", [HEAD_DIM, 32]),
    ("blk.0.attn_k", "model.layers.0.self_attn.k_proj", [HEAD_DIM, 32]),
    ("blk.0.attn_v", "model.layers.0.self_attn.v_proj", [HEAD_DIM, 32]),
    ("blk.0.attn_output", "model.layers.0.self_attn.o_proj", [32, HEAD_DIM]),
    ("blk.0.ffn_gate", "model.layers.0.mlp.gate_proj", [96, 32]),
    ("blk.0.ffn_up", "model.layers.0.mlp.up_proj", [96, 32]),
    ("blk.0.ffn_down", "model.layers.0.mlp.down_proj", [32, 96]),
];

/// A file, read by the format's specification.
struct Gguf {
    metadata: BTreeMap<String, Value>,
    tensors: Tensors,
}

struct Cursor<'a>(&'a [u8]);

impl Cursor<'_> {
    fn bytes(&mut self, count: usize) -> &[u8] {
        self.0.split_off(..count).unwrap()
    }

    fn number(&mut self, size: usize) -> usize {
        self.bytes(size).iter().rev().fold(0, |number, byte| number << 8 | usize::from(*byte))
    }

    fn text(&mut self) -> String {
        let length = self.number(8);
        String::from_utf8(self.bytes(length).into()).unwrap()
    }

    fn value(&mut self, kind: usize) -> Value {
        match kind {
            4 | 5 => self.number(4).into(),
            6 => f32::from_bits(self.number(4) as u32).into(),
            7 => (self.number(1) == 1).into(),
            8 => self.text().into(),
            9 => {
                let kind = self.number(4);
                (0..self.number(8)).map(|_| self.value(kind)).collect()
            }
            other => panic!("a value of type {other}"),
        }
    }
}

fn decode(dtype: Dtype, count: usize, bytes: &[u8]) -> Vec<f64> {
    let view = TensorView::new(dtype, vec![count], &bytes[..count * dtype.bitsize() / 8]).unwrap();
    floats(&view).into_iter().map(f64::from).collect()
}

fn decode_q8(count: usize, bytes: &[u8]) -> Vec<f64> {
    let block = |block: &[u8]| {
        let scale = decode(Dtype::F16, 1, block)[0];
        Vec::from_iter(block[2..].iter().map(|code| f64::from(*code as i8) * scale))
    };
    bytes.chunks(34).take(count / 32).flat_map(block).collect()
}

impl Gguf {
    fn read(bytes: &[u8]) -> Self {
        let mut cursor = Cursor(bytes);
        assert_eq!(cursor.bytes(8), b"GGUF\x03\0\0\0");
        let tensor_count = cursor.number(8);
        let mut metadata = BTreeMap::new();
        for _ in 0..cursor.number(8) {
            let key = cursor.text();
            let kind = cursor.number(4);
            assert_eq!(metadata.insert(key, cursor.value(kind)), None);
        }
        let mut listed = Vec::new();
        for _ in 0..tensor_count {
            let name = cursor.text();
            let mut shape = Vec::from_iter((0..cursor.number(4)).map(|_| cursor.number(8)));
            shape.reverse();
            listed.push((name, shape, cursor.number(4), cursor.number(8)));
        }
        let data = &bytes[(bytes.len() - cursor.0.len()).next_multiple_of(32)..];
        let mut tensors = Tensors::new();
        for (name, shape, kind, offset) in listed {
            assert_eq!(offset % 32, 0);
            let count = shape.iter().product();
            let values = match kind {
                0 => decode(Dtype::F32, count, &data[offset..]),
                1 => decode(Dtype::F16, count, &data[offset..]),
                8 => decode_q8(count, &data[offset..]),
                30 => decode(Dtype::BF16, count, &data[offset..]),
                other => panic!("a tensor of type {other}"),
            };
            tensors.insert(name, (shape, values));
        }
        Self { metadata, tensors }
    }
}

fn trained() -> Case {
    let case = Case::new("llama3");
    let matrices = MATRICES.iter().zip(1..);
    let tensors = matrices
        .map(|((_, name, shape), seed)| (format!("{name}.weight"), seeded(seed, *shape, 32.0)));
    write_llama(&case, [128, 32, 96], Dtype::BF16, tensors.collect());
    write_tokenizer(&case);
    train(&case, &[]);
    case
}

fn export(case: &Case, model: &str, out: &str) -> Command {
    case.rpipe(&["export", model, "--out", out])
}

#[test]
fn each_value_is_rounded_once_from_the_merged_sum() {
    let case = trained();
    exits(0, &mut case.rpipe(&["merge", "run", "--out", "merged", "--dtype", "f32"]));
    let merged = case.tensors("merged/model.safetensors");
    // A step of each type, as a share of the value. For q8_0 it is half a step, as a share of the block's largest.
    for (kind, limit) in [("f16", 1.0 / 1024.0), ("bf16", 1.0 / 128.0), ("q8_0", 0.57 / 127.0)] {
        let file = format!("{kind}.gguf");
        assert_eq!(
            answers(export(&case, "run", &file).args(["--type", kind])),
            format!("{file}\n")
        );
        let Gguf { tensors, .. } = Gguf::read(&case.read(&file));
        assert_eq!(tensors.len(), merged.len());
        assert_eq!(tensors["blk.0.ffn_norm.weight"], (vec![32], vec![1.0; 32]));
        for (theirs, ours, shape) in MATRICES {
            let (found_shape, found) = &tensors[&format!("{theirs}.weight")];
            assert_eq!(*found_shape, shape);
            let mut rows = Vec::from_iter(merged[&format!("{ours}.weight")].1.chunks(shape[1]));
            if theirs.ends_with("_q") || theirs.ends_with("_k") {
                // llama.cpp's RoPE turns neighbours, and transformers' a head's two halves.
                rows = (0..HEAD_DIM).map(|at| rows[at / 2 + at % 2 * HEAD_DIM / 2]).collect();
            }
            for (found, exact) in found.chunks(32).zip(rows.concat().chunks(32)) {
                let largest = exact.iter().fold(0f64, |most, it| most.max(it.abs()));
                for (found, exact) in found.iter().zip(exact) {
                    let size = if kind == "q8_0" { largest } else { exact.abs().max(1e-4) };
                    assert!(
                        (found - exact).abs() <= limit * size,
                        "{found} for {exact} in {kind} {theirs}"
                    );
                }
            }
        }
    }
}

#[test]
fn the_file_and_the_modelfile_have_the_tokenizer_the_template_and_the_stops() {
    let case = trained();
    case.write("model/generation_config.json", r#"{"eos_token_id": [1, 2], "temperature": 0.5}"#);
    assert!(exits(0, &mut export(&case, "model", "my model.gguf")).contains("ollama create"));
    let Gguf { metadata, .. } = Gguf::read(&case.read("my model.gguf"));
    let expected = json!({
        "general.architecture": "llama", "llama.block_count": 1, "llama.attention.key_length": 64,
        "tokenizer.ggml.model": "llama", "tokenizer.ggml.add_bos_token": true,
        "tokenizer.ggml.bos_token_id": 0, "tokenizer.ggml.eos_token_id": 1, "tokenizer.ggml.eot_token_id": 2,
    });
    expected
        .as_object()
        .unwrap()
        .iter()
        .for_each(|(key, value)| assert_eq!(metadata[key], *value, "{key}"));
    let tokens = metadata["tokenizer.ggml.tokens"].as_array().unwrap();
    assert_eq!(
        (tokens.len(), &tokens[3], &tokens[127]),
        (128, &json!("<reply>"), &json!("[PAD127]"))
    );
    assert!(metadata["tokenizer.chat_template"].as_str().unwrap().starts_with("{{ bos_token }}"));
    let modelfile = case.text("my model.Modelfile");
    assert!(modelfile.starts_with("FROM \"./my model.gguf\"\nTEMPLATE"), "{modelfile}");
    let parts = [
        "[system {{ .System }}][user ",
        "<reply>",
        "stop \"<eos>\"",
        "stop \"<end>\"",
        "temperature 0.5",
    ];
    parts.iter().for_each(|part| assert!(modelfile.contains(part), "{part} in {modelfile}"));
}

#[test]
fn the_modelfile_has_the_texts_around_tools_calls_and_results() {
    let case = trained();
    let template = "{% for tool in tools or [] %}{{ tool | tojson }};{% endfor %}\
        {% for m in messages %}[{{ m.role }} {{ m.content }}\
        {% for call in m.tool_calls or [] %}(call {{ call.function | tojson }}){% endfor %}]\
        {% endfor %}{% if add_generation_prompt %}[assistant {% endif %}";
    case.write("model/chat_template.jinja", template);
    exits(0, &mut export(&case, "model", "a.gguf"));
    let modelfile = case.text("a.Modelfile");
    for part in [
        "{{ range $i, $_ := .Tools }}{{ if $i }};{{ end }}{{ json . }}{{ end }};[user ",
        r#"{{- if .ToolCalls }}(call {"name": "{{ range"#,
        r#"{{ if eq $last "call" }}})][tool {{ else if eq $last "assistant" }}][tool {{"#,
    ] {
        assert!(modelfile.contains(part), "{part} in {modelfile}");
    }
}

#[test]
fn tools_may_be_typescript_and_a_call_may_start_otherwise_than_an_answer() {
    let case = trained();
    let template = "{% if tools %}namespace functions {\n\n\
        {% for tool in tools %}type {{ tool.function.name }};{% endfor %}} // namespace functions{% endif %}\
        {% for m in messages %}{% if m.tool_calls %}{% set call = m.tool_calls[0].function %}\
        [assistant to={{ call.name }}:{{ call.arguments | tojson }}]\
        {% elif m.role == 'tool' %}[{{ messages[loop.index0 - 1].tool_calls[0].function.name }} {{ m.content | tojson }}]\
        {% else %}[{{ m.role }}:{{ m.content }}]{% endif %}{% endfor %}\
        {% if add_generation_prompt %}[assistant{% endif %}";
    case.write("model/chat_template.jinja", template);
    let stderr = exits(0, &mut export(&case, "model", "a.gguf"));
    assert!(!stderr.contains("warning"), "{stderr}");
    let modelfile = case.text("a.Modelfile");
    for part in [
        "namespace functions {\n\n{{ range .Tools }}// {{ .Function.Description }}",
        r#"{{ if $calls }}{{ if eq $last "start" }}][assistant{{ else"#,
        "{{- if .ToolCalls }} to={{ range",
        r#"{{ if eq $last "call" }}][{{ $called }} {{ else"#,
        "{{ if $i }}{{ break }}{{ end }}",
        "{{ json .Content }}",
    ] {
        assert!(modelfile.contains(part), "{part} in {modelfile}");
    }
}

#[test]
fn a_template_that_ollama_has_code_for_is_left_to_it() {
    let case = trained();
    case.write("model/generation_config.json", r#"{"do_sample": false, "temperature": 0.5}"#);
    let chat = "{{ bos_token }}{% for m in messages %}<reply>{{ m.content }}{% endfor %}";
    for (name, marks, renderer) in [
        ("thinker", "<|im_start|> <parameter= <think>", Some("qwen3.5")),
        ("coder", "<|im_start|> <parameter=", Some("qwen3-coder")),
        ("e4b", "<|turn> <|tool_call>", Some("gemma4-small")),
        ("12b", r"<|turn> <|tool_call> <|channel>thought\n<channel|>", Some("gemma4-large")),
        ("olmo", "<function_calls> tools | tojson a helpful function-calling AI", Some("olmo3")),
        ("olmo-think", "<function_calls> a helpful function-calling AI", None),
        ("other", "<parameter=", None),
    ] {
        case.write("model/chat_template.jinja", format!("{{# {marks} #}}{chat}"));
        exits(0, &mut export(&case, "model", &format!("{name}.gguf")));
        let modelfile = case.text(&format!("{name}.Modelfile"));
        assert_eq!(modelfile.lines().find_map(|line| line.strip_prefix("RENDERER ")), renderer);
        assert!(modelfile.contains("PARAMETER temperature 0\n"), "{modelfile}");
        let Gguf { metadata, .. } = Gguf::read(&case.read(&format!("{name}.gguf")));
        assert_eq!(metadata["tokenizer.ggml.add_bos_token"], renderer.is_none());
    }
}

/// A family's reference model, with a tokenizer and an `edit` to its config. Gives its file and the warnings.
fn exported(family: &str, edit: impl FnOnce(&mut Value)) -> (Gguf, String) {
    let case = Case::new(family);
    write_tokenizer(&case);
    case.edit_json("model/config.json", edit);
    let stderr = exits(0, &mut export(&case, "model", "a.gguf"));
    (Gguf::read(&case.read("a.gguf")), stderr)
}

#[test]
fn prompts_that_ollamas_own_code_writes_otherwise_are_warned_of() {
    let case = trained();
    let chat = "{% for m in messages %}<reply>{{ m.content }}{% endfor %}";
    let qwen = "{# <|im_start|> <parameter= <think> #}";
    let gemma = "{# <|turn> <|tool_call> #}";
    let templates = [
        (format!("{qwen}{chat}"), None),
        (format!("{qwen}{chat}</think>"), Some("--think=false")),
        (format!("{qwen}<|im_start|>system {chat}"), Some("its system turn")),
        (format!("{gemma}<|think|>{chat}"), None),
        (format!("{gemma}{chat}"), Some("--think=false")),
    ];
    for (at, (template, warning)) in templates.into_iter().enumerate() {
        case.write("model/chat_template.jinja", &template);
        let stderr = exits(0, &mut export(&case, "model", &format!("{at}.gguf")));
        assert_eq!(stderr.contains("warning"), warning.is_some(), "{template}: {stderr}");
        assert!(stderr.contains(warning.unwrap_or_default()), "{template}: {stderr}");
    }
}

#[test]
fn ministral_has_its_rope_under_ollamas_names_too() {
    let (Gguf { metadata, .. }, _) = exported("ministral3", |_| {});
    for (key, value) in
        [("scaling.mscale", 1.0), ("scaling.mscale_all_dim", 1.0), ("scaling_beta", 0.4)]
    {
        assert_eq!(metadata[&format!("mistral3.rope.{key}")], json!(value as f32), "{key}");
    }
}

#[test]
fn qwen3_has_yarns_amplitude_in_the_norm_of_its_queries() {
    let (plain, _) = exported("qwen3_vl", |_| {});
    let (scaled, _) = exported("qwen3_vl", |config| stretch(&mut config["text_config"]));
    let amplitude = 1.0 + 0.1 * 4f64.ln();
    let left = scaled.metadata["qwen3.rope.scaling.attn_factor"].as_f64().unwrap();
    assert!((left * amplitude - 1.0).abs() < 1e-6, "llama.cpp would apply it twice: {left}");
    let name = "blk.0.attn_q_norm.weight";
    for (scaled, plain) in scaled.tensors[name].1.iter().zip(&plain.tensors[name].1) {
        assert!((scaled / plain - amplitude.powi(2)).abs() < 1e-6, "{scaled} for {plain}");
    }
}

/// Gives a config YaRN, with a factor of 4.
fn stretch(config: &mut Value) {
    let rope = &mut config["rope_parameters"];
    rope["rope_type"] = "yarn".into();
    rope["factor"] = 4.0.into();
    rope["original_max_position_embeddings"] = 64.into();
}

#[test]
fn what_ollama_would_run_otherwise_is_warned_of() {
    for is_stretched in [false, true] {
        let (_, stderr) = exported("qwen3_5_moe", |config| {
            config["text_config"]["rms_norm_eps"] = 1e-6.into();
            if is_stretched {
                stretch(&mut config["text_config"]);
            }
        });
        assert_eq!(stderr.contains("scaled RoPE"), is_stretched, "{stderr}");
    }
    for (family, warning) in
        [("gemma3_text", "sliding layers"), ("gemma4_text", "published chat template")]
    {
        let (_, stderr) = exported(family, |_| {});
        assert!(stderr.contains(warning), "{stderr}");
    }
}

#[test]
fn what_cannot_be_exported_is_refused_and_leaves_nothing() {
    let case = trained();
    case.write("taken.Modelfile", "mine");
    let before = case.names(".");
    assert_refused(
        export(&case, "run", "a.gguf").args(["--type", "Q4_K_M"]),
        "Q4_K_M",
        "llama-quantize",
    );
    assert_refused(&mut export(&case, "run", "a.bin"), ".gguf", "model.gguf");
    assert_refused(
        &mut export(&case, "run", "taken.gguf"),
        "taken.Modelfile already exists",
        "--out",
    );
    assert_refused(&mut case.rpipe(&["merge", "run", "--out", "a.gguf"]), "", "rpipe export");
    assert_eq!((case.names("."), case.text("taken.Modelfile")), (before, "mine".into()));
    for (family, cause) in [
        ("qwen4", "does not run qwen4"),
        ("qwen3_moe", "dense layers between"),
        ("qwen3_5_moe", "another rms_norm_eps"),
        ("qwen4_moe", "another rms_norm_eps"),
    ] {
        assert_refused(&mut export(&Case::new(family), "model", "a.gguf"), cause, "rpipe merge");
    }
    case.edit_json("model/config.json", |config| {
        stretch(config);
        config["rope_parameters"]["truncate"] = false.into();
    });
    assert_refused(&mut export(&case, "model", "a.gguf"), "this RoPE", "rpipe merge");
}
