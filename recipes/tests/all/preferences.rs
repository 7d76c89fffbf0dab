//! The rows of DPO and KTO, as TRL, ShareGPT and LLaMA-Factory write them.

use serde_json::{Value, json};

use crate::fixture::{Job, TEMPLATE, refused, shown, warned};

const DPO: &str = "train.objective=dpo";
const KTO: &str = "train.objective=kto";

fn turn(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

fn said(from: &str, value: &str) -> Value {
    json!({ "from": from, "value": value })
}

fn sequences(job: &Job, row: &Value, overrides: &[&str]) -> Vec<String> {
    let dataset = job
        .dataset(std::slice::from_ref(row), overrides)
        .unwrap_or_else(|it| panic!("{row}: {it}"));
    dataset.examples().flat_map(|example| example.sequences()).map(|it| shown(&it)).collect()
}

fn answered(history: &str, answer: &str) -> String {
    format!("<bos>{history}<turn>user\nq<end>\n<turn>assistant\n«{answer}<end>»\n")
}

#[test]
fn each_form_of_a_pair_gives_the_same_two_texts() {
    let job = Job::with_template(TEMPLATE);
    let question = turn("user", "q");
    let good = turn("assistant", "good");
    let bad = turn("assistant", "bad");
    for row in [
        json!({ "prompt": "q", "chosen": "good", "rejected": "bad" }),
        json!({ "prompt": [question], "chosen": [good], "rejected": [bad] }),
        json!({ "chosen": [question, good], "rejected": [question, bad] }),
        json!({ "prompt": "q", "chosen": [question, good], "rejected": [question, bad], "messages": [question, good] }),
        json!({ "conversations": [said("human", "q")], "chosen": said("gpt", "good"), "rejected": said("gpt", "bad") }),
        json!({ "instruction": "q", "input": "", "chosen": "good", "rejected": "bad" }),
    ] {
        for objective in [DPO, KTO] {
            let found = sequences(&job, &row, &[objective]);
            assert_eq!(found, ["good", "bad"].map(|it| answered("", it)), "{row}");
        }
    }
    let renamed = json!({ "ask": "q", "win": "good", "lose": "bad" });
    let columns = "data.columns={prompt='ask', chosen='win', rejected='lose'}";
    assert_eq!(sequences(&job, &renamed, &[DPO, columns])[1], answered("", "bad"));
}

#[test]
fn earlier_answers_belong_to_the_prompt() {
    let job = Job::with_template(TEMPLATE);
    let chat = |last| {
        json!([
            turn("user", "a"),
            turn("assistant", "b"),
            turn("user", "q"),
            turn("assistant", last)
        ])
    };
    let expected = answered("<turn>user\na<end>\n<turn>assistant\nb<end>\n", "good");
    let pair = json!({ "chosen": chat("good"), "rejected": chat("bad") });
    assert_eq!(sequences(&job, &pair, &[DPO])[0], expected);
    assert_eq!(
        sequences(&job, &json!({ "messages": chat("good"), "label": true }), &[KTO]),
        [expected]
    );
}

#[test]
fn two_plain_texts_share_their_prompt() {
    let row = json!({ "chosen": "The sky is blue", "rejected": "The sky is green" });
    let found = sequences(&Job::with_template(TEMPLATE), &row, &[DPO]);
    assert_eq!(found, ["<bos>The sky is« blue<eos>»", "<bos>The sky is« green<eos>»"]);
}

#[test]
fn a_label_is_read_in_each_spelling_or_refused() {
    let job = Job::with_template(TEMPLATE);
    let row = |key: &str, label| json!({ "prompt": "q", "completion": "a", key: label });
    let rows = [row("label", json!(true)), row("label", json!(0)), row("kto_tag", json!("False"))];
    let dataset = job.dataset(&rows, &[KTO]).unwrap();
    let labels = Vec::from_iter(dataset.examples().map(|it| it.detail.is_desirable));
    assert_eq!(labels, [true, false, false].map(Some));
    refused(job.dataset(&[row("label", json!(3))], &[KTO]), "the label is 3", "true for a good");
}

#[test]
fn a_pair_is_kept_whole_or_left_out() {
    let job = Job::with_template(TEMPLATE);
    let pair = |rejected: &str| json!({ "prompt": "q", "chosen": "a", "rejected": rejected });
    let dataset = job.dataset(&[pair("b"), pair("a")], &[DPO]).unwrap();
    assert_eq!(dataset.examples().len(), 1);
    warned(&dataset, &["same"]);
    let short = [DPO, "data.max_length=40", "data.too_long=drop"];
    assert_eq!(
        job.dataset(&[pair("b"), pair(&"b".repeat(50))], &short).unwrap().examples().len(),
        1
    );
}
