//! `rpipe data`, and the token cache as the command uses it.

use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Case, answers, assert_refused};

fn data(case: &Case, arguments: &[&str]) -> Command {
    let mut command = case.rpipe(&[&["data", "recipe.toml"], arguments].concat());
    command.env("XDG_CACHE_HOME", case.path("cache")).env_remove("NO_COLOR");
    command.env_remove("CLICOLOR_FORCE");
    command
}

/// A model whose tokenizer has a token for each ASCII character, with the last of them as EOS.
fn with_tokenizer() -> Case {
    let case = Case::new("llama3");
    let vocabulary: Value = (0..128u8).map(|id| (char::from(id).to_string(), id)).collect();
    let model = json!({ "type": "BPE", "vocab": vocabulary, "merges": [] });
    case.write("model/tokenizer.json", json!({ "model": model }).to_string());
    case.write("model/tokenizer_config.json", json!({ "eos_token": "~" }).to_string());
    case
}

#[test]
fn json_is_every_example_in_file_order_and_reads_back() {
    let case = Case::new("llama3");
    let printed = answers(&mut data(&case, &["--json"]));
    case.write("printed.jsonl", &printed);
    let (lines, rows) = (case.lines("printed.jsonl"), case.lines("../rows.jsonl"));
    assert_eq!(lines.len(), rows.len());
    for (line, row) in lines.iter().zip(&rows) {
        assert_eq!(line["input_ids"], row["input_ids"]);
        assert_eq!(line["labels"], *row.get("labels").unwrap_or(&row["input_ids"]));
    }
    let again = answers(&mut data(&case, &["--json", "--set", "data.train=printed.jsonl"]));
    assert_eq!(again, printed);
    assert!(!case.path("cache").exists(), "small data skips the cache");
}

#[test]
fn samples_show_their_targets_and_users_text_stays_text() {
    let case = with_tokenizer();
    case.write(
        "../rows.jsonl",
        "Prompt;Completion\nred \x1b[31m?;\"no\nbell\x07\"\nlong question;long answer\n",
    );
    let settings = ["--set", "data.max_length=20"];
    let shown = answers(&mut data(&case, &settings));
    for line in [
        "train     2 rows, 2 examples, 39 tokens, 16 targets (41%)\n          1 truncated\n",
        "shortest 19,",
        "example 1: 19 tokens, 9 targets\nred \\u{1b}[31m?«no\nbell\\u{7}~»\n",
        "long question«long an»",
    ] {
        assert!(shown.contains(line), "no {line:?} in:\n{shown}");
    }
    let coloured = answers(data(&case, &settings).env("CLICOLOR_FORCE", "1"));
    assert!(
        coloured.contains("long question\x1b[32mlong an\x1b[0m") && !coloured.contains("\x1b[31m")
    );

    case.write("model/chat_template.jinja", "{{ raise_exception(messages[0].content) }}");
    assert_refused(&mut data(&case, &[]), "red \\u{1b}[31m?", "template");
}

#[test]
fn large_data_is_kept_under_the_users_cache_folder() {
    let case = Case::new("llama3");
    case.write(
        "../rows.jsonl",
        format!("{}\n", json!({ "input_ids": vec![7; 1000] })).repeat(1100),
    );
    let run = || answers(&mut data(&case, &["--set", "data.max_length=1000"]));
    let first = run();
    assert!(first.contains("1100000 tokens"), "{first}");
    assert_eq!(std::fs::read_dir(case.path("cache/rpipe/tokens")).unwrap().count(), 1);
    assert_eq!(run(), first);
}
