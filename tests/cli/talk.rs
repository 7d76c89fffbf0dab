//! `generate --prompts`, `chat`, `eval --generate` and the report's answers.

use std::fs::File;
use std::process::Command;

use serde_json::{Value, json};

use crate::generate::{saying, spelt};
use crate::support::{Case, answers, assert_refused, exits};

fn write_rows(case: &Case, file: &str, rows: &[Value]) {
    case.write(file, rows.iter().map(|row| format!("{row}\n")).collect::<String>());
}

fn json_lines(command: &mut Command) -> Vec<Value> {
    answers(command.arg("--json")).lines().map(|it| serde_json::from_str(it).unwrap()).collect()
}

fn prompts(answers: &[Value]) -> Vec<String> {
    answers.iter().map(|answer| spelt(&answer["prompt_ids"])).collect()
}

fn answer_all(case: &Case, file: &str) -> Command {
    case.rpipe(&["generate", "model", "--device", "cpu", "--prompts", file])
}

/// Makes the template show how many tools a row has.
fn count_tools(case: &Case) {
    case.edit_json("model/tokenizer_config.json", |config| {
        let template = config["chat_template"].as_str().unwrap();
        config["chat_template"] =
            template.replace("{{ mood }}", "{% if tools %}{{ tools | length }}{% endif %}").into();
    });
}

fn tools() -> Value {
    json!([{ "type": "function", "function": { "name": "f", "parameters": {} } }])
}

#[test]
fn rows_of_any_shape_are_answered_in_order_without_their_last_turn() {
    let case = saying("<reply> O K <eos>");
    count_tools(&case);
    let turn = |role, content| json!({ "role": role, "content": content });
    let rows = [
        json!({ "prompt": "a" }),
        json!({ "instruction": "b", "output": "no" }),
        json!({ "messages": [turn("user", "c"), turn("assistant", "d"), turn("user", "e"), turn("assistant", "no")] }),
        json!({ "conversations": [{ "from": "human", "value": "f" }], "tools": tools() }),
        json!({ "prompt": "g", "chosen": "no", "rejected": "never" }),
    ];
    write_rows(&case, "asked.jsonl", &rows);
    let all = json_lines(&mut answer_all(&case, "asked.jsonl"));
    let turns = ["[user a]", "[user b]", "[user c][assistant d][user e]", "1[user f]", "[user g]"];
    assert_eq!(prompts(&all), turns.map(|it| format!("<bos>{it}<reply>")));
    assert!(all.iter().all(|answer| answer["text"] == "OK" && answer["complete"] == true));
    let stderr = exits(0, &mut answer_all(&case, "asked.jsonl"));
    assert!(stderr.contains("5 answers of 15 tokens") && stderr.contains("tokens/s"), "{stderr}");

    case.write("saved.csv", "\u{feff}prompt\r\n\"a, b\"\r\n");
    assert_eq!(
        prompts(&json_lines(&mut answer_all(&case, "saved.csv"))),
        ["<bos>[user a, b]<reply>"]
    );
    write_rows(
        &case,
        "bad.jsonl",
        &[json!({ "prompt": "a" }), json!({ "prompt": "a".repeat(300) })],
    );
    assert_refused(&mut answer_all(&case, "bad.jsonl"), "bad.jsonl:2", "shorten");
}

#[test]
fn a_draw_depends_on_its_row_and_not_on_the_batch_or_the_memory() {
    let case = Case::of_objective("grpo");
    let drawn = |file, flags: &[&str]| {
        let mut command = answer_all(&case, file);
        json_lines(
            command.args(["--temperature", "1", "--seed", "4", "--max-tokens", "20"]).args(flags),
        )
    };
    let rows = case.lines("prompts.jsonl");
    let many = Vec::from_iter(rows.iter().cycle().take(300).cloned());
    write_rows(&case, "many.jsonl", &many);
    write_rows(&case, "few.jsonl", &rows[..3]);
    let all = drawn("many.jsonl", &[]);
    assert!(all.len() == 300 && all[..20] != all[20..40]);
    assert_eq!(drawn("few.jsonl", &[]), all[..3]);
    assert_eq!(drawn("prompts.jsonl", &["--vram", "950KiB"]), all[..20]);
}

#[test]
fn a_chat_keeps_its_history_and_takes_tools_results() {
    let case = saying("<reply> O K <eos>");
    count_tools(&case);
    case.write("tools.json", tools().to_string());
    case.write("typed.txt", "a\r\n\r\n/tool 5\r\n/clear\r\nb\\\r\nc\r\n/exit\r\nunread\r\n");
    let mut chat = case.rpipe(&["chat", "model", "--system", "Be", "--tools", "tools.json"]);
    chat.args(["--device", "cpu"]).stdin(File::open(case.path("typed.txt")).unwrap());
    let turns = ["[user a]", "[user a][assistant OK][tool 5]", "[user b\nc]"];
    assert_eq!(
        prompts(&json_lines(&mut chat)),
        turns.map(|it| format!("<bos>1[system Be]{it}<reply>"))
    );
    assert_refused(
        &mut case.rpipe(&["chat", "model", "--tools", "typed.txt"]),
        "tools",
        "JSON list",
    );
}

#[test]
fn eval_scores_the_answers_by_exact_match_or_by_the_recipes_rewards() {
    let case = saying("<reply> = 4 2 <eos>");
    let row = |answer, total| json!({ "prompt": "a", "completion": answer, "total": total });
    write_rows(
        &case,
        "sums.jsonl",
        &[row("=42", 42), row(" =42\n", 7), row("42", 42), row("7", 42)],
    );
    let recipe = "model.path = 'model'\ndata = { train = 'sums.jsonl', eval = 'sums.jsonl' }\n";
    let figures = |rewards: &str| {
        case.write("sums.toml", format!("{recipe}{rewards}"));
        json_lines(&mut case.rpipe(&["eval", "sums.toml", "--generate"])).remove(0)
    };
    let usual = figures("");
    assert!(
        usual["eval_rewards"] == json!({ "exact_match": 0.5 }) && usual["eval_loss"].is_f64(),
        "{usual}"
    );
    let own = figures(
        "[[rewards]]\nkind = 'number'\ncolumn = 'total'\n[[rewards]]\nkind = 'regex'\npattern = '^='\nweight = 2",
    );
    assert_eq!(own["eval_rewards"], json!({ "number": 0.75, "regex": 1.0 }));
    assert_eq!(own["eval_reward"], 2.75);
}

#[test]
fn the_report_shows_answers_before_and_after_as_text() {
    let case = Case::of_objective("dpo");
    exits(0, &mut case.finetune(&["data.eval=pairs.jsonl", "output.samples=1"]));
    let report = case.text("run/report.html");
    let [before, after] = ["start", "run"].map(|model| {
        let mut command = case.rpipe(&["generate", model, "--prompts", "pairs.jsonl"]);
        let first = json_lines(command.args(["--max-tokens", "128", "--device", "cpu"])).remove(0);
        let text = first["text"].as_str().unwrap().replace('<', "&lt;").replace('>', "&gt;");
        report.find(&format!("<p>{text}</p>")).unwrap_or_else(|| panic!("no {text} in {report}"))
    });
    assert!(before < after && report.contains("&lt;reply&gt;") && !report.contains("<reply>"));
    let bare = ["data.eval=pairs.jsonl", "output.samples=0", "output.dir=bare"];
    exits(0, &mut case.finetune(&bare));
    assert!(!case.text("bare/report.html").contains("&lt;reply&gt;"));
}
