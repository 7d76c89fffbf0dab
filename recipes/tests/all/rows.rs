//! Data files and the shapes of their rows.

use rpipe_recipes::{Example, Limits};
use serde_json::json;

use crate::fixture::*;

#[test]
fn token_rows_need_no_tokenizer() {
    let rows = [
        json!({ "input_ids": [5, 6, 7], "labels": [-100, -100, 9] }),
        json!({ "input_ids": [5, 6], "attention_mask": [1, 1] }),
        json!({ "input_ids": [5, 6], "labels": [5, -100] }),
        json!({ "input_ids": [5] }),
        json!({ "input_ids": [] }),
    ];
    let dataset = Job::bare().dataset(&rows, &[]).unwrap();
    let kept = [
        Example::new(vec![5, 6, 7], vec![None, None, Some(9)]),
        Example::new(vec![5, 6], vec![Some(5), Some(6)]),
    ];
    assert_eq!(all(&dataset), kept);
    let counts = dataset.counts();
    assert_eq!((counts.rows, counts.target_tokens, counts.dropped_no_target), (5, 2, 3));
    warned(&dataset, &["3 of 5 rows: dropped, with no loss token"]);
    refused(Job::bare().dataset(&rows[2..], &[]), "no row is left", "label");
}

#[test]
fn a_token_rows_mask_marks_its_responses() {
    for mask in ["completion_mask", "assistant_masks"] {
        let rows = [json!({ "input_ids": [5, 6, 7, 8], mask: [0, 0, 1, 0] })];
        let dataset = Job::bare().dataset(&rows, &[]).unwrap();
        assert_eq!(all(&dataset)[0].labels, [None, None, Some(7), None]);
    }
}

#[test]
fn text_gets_one_bos_and_one_eos_which_is_a_target_though_it_pads() {
    for text in ["hi", "<bos>hi", "hi<eos>"] {
        assert_eq!(Job::base().show(json!({ "text": text }), &[]), "«<bos>hi<eos>»");
    }
    let error = refused(Job::bare().dataset(&[json!({ "text": "a" })], &[]), "tokenizer.json", "");
    assert!(!error.problem.contains("rows.jsonl"), "the row is not at fault: {error}");
}

#[test]
fn a_long_document_is_cut_into_pieces() {
    let pieces = |text| {
        let dataset =
            Job::base().dataset(&[json!({ "text": text })], &["data.max_length=4"]).unwrap();
        assert_eq!((dataset.counts().split, dataset.counts().truncated), (1, 0));
        all(&dataset).iter().map(shown).collect::<Vec<_>>()
    };
    assert_eq!(pieces("abcdefgh"), ["«<bos>abc»", "«defg»", "«h<eos>»"]);
    assert_eq!(pieces("abcdefg"), ["«<bos>abc»", "«def»", "«g<eos>»"]);
}

#[test]
fn a_prompt_and_completion_are_a_chat_or_else_joined() {
    let job = Job::with_template(TEMPLATE);
    let row = json!({ "q": "Add", "a": "3", "input": "1 2", "id": 7 });
    let columns = "data.columns={ prompt = 'q', completion = 'a' }";
    assert_eq!(
        job.show(row.clone(), &[columns]),
        "<bos><turn>user\nAdd\n\n1 2<end>\n<turn>assistant\n«3<end>»\n"
    );
    let joined = "<bos>Add\n\n1 2«3<eos>»";
    assert_eq!(job.show(row.clone(), &[columns, "model.chat_template=none"]), joined);
    assert_eq!(Job::base().show(row.clone(), &[columns]), joined);
    assert_eq!(
        Job::base().show(row.clone(), &[columns, "data.train_on=all"]),
        "«<bos>Add\n\n1 23<eos>»"
    );
    // A field has one meaning: as the prompt, `input` is not also the input.
    let swapped = "data.columns={ prompt = 'input', completion = 'a' }";
    assert_eq!(Job::base().show(row.clone(), &[swapped]), "<bos>1 2«3<eos>»");
    let misspelt = job.dataset(&[row], &[columns, "data.columns.system=sytem"]).unwrap();
    warned(&misspelt, &["no field \"sytem\""]);
    refused(Job::base().dataset(&[chat(&["a", "b"])], &[]), "no chat template", "chat_template");
}

#[test]
fn long_rows_are_truncated_dropped_or_refused() {
    let pair = |prompt: usize, completion: usize| json!({ "prompt": "p".repeat(prompt), "completion": "c".repeat(completion) });
    let job = Job::base();
    let rows = [pair(31, 31), pair(60, 9), pair(200, 1)];
    let load = |rows, policy| job.dataset(rows, &["data.max_length=64", policy]);

    let dataset = load(&rows, "data.too_long=truncate").unwrap();
    assert_eq!(shown(&all(&dataset)[1]), format!("<bos>{}«ccc»", "p".repeat(60)));
    let counts = dataset.counts();
    assert_eq!((counts.examples, counts.truncated, counts.dropped_no_target), (2, 1, 1));
    warned(&dataset, &["rows.jsonl:3)", "rows.jsonl:2)"]);

    let counts = load(&rows, "data.too_long=drop").unwrap().counts();
    assert_eq!((counts.examples, counts.dropped_too_long, counts.longest), (1, 2, 64));
    refused(
        load(&rows, "data.too_long=error"),
        "rows.jsonl:2: the row has 71 tokens",
        "max_length",
    );
    refused(load(&rows[2..], "data.too_long=truncate"), "no row is left", "raise data.max_length");
    warned(&job.dataset(&rows, &["data.max_length=5000"]).unwrap(), &["context of 4096"]);
}

#[test]
fn bad_rows_are_named_by_file_and_line() {
    let job = Job::with_template(TEMPLATE);
    let message = |fields: &str| format!(r#"{{"messages": [{{{fields}}}]}}"#);
    for (row, problem) in [
        (r#"{"text": "a""#, "not valid JSON"),
        ("```", "a Markdown fence"),
        ("7", "not a JSON object"),
        (&"[".repeat(100_000), "nests more than 127 levels"),
        (r#"{"text": 5}"#, "\"text\" is not text"),
        (r#"{"prompt": "a"}"#, "no \"completion\""),
        (r#"{"question": "a"}"#, "fields [\"question\"]"),
        (r#"{"input_ids": [1, 128]}"#, "token 128 is outside the model's vocabulary of 128"),
        (r#"{"input_ids": [1, -100]}"#, "token -100 is outside"),
        (r#"{"input_ids": [1, 2], "labels": [1, 4294967297]}"#, "labels: token 4294967297"),
        (r#"{"input_ids": [1, 2], "labels": [1]}"#, "labels has 1 entries"),
        (r#"{"input_ids": [1, 2.5]}"#, "whole numbers"),
        (r#"{"input_ids": [1, 2], "attention_mask": [1, 0]}"#, "padded"),
        (r#"{"input_ids": [1, 2], "completion_mask": [1]}"#, "completion_mask has 1 entries"),
        (r#"{"prompt": "a", "response": "b", "text": "c"}"#, "\"text\" or on \"prompt\""),
        (r#"{"prompt": "a", "completion": "b", "kto_tag": false}"#, "preference row"),
        (
            r#"{"prompt": "a", "completion": "b", "chat_template_kwargs": {"bos_token": ""}}"#,
            "set bos_token to",
        ),
        (r#"{"messages": []}"#, "no messages"),
        (r#"{"messages": "hi"}"#, "list of messages"),
        (&message(r#""content": "a""#), "has no role"),
        (&message(r#""role": "bot", "content": "a""#), "message 1: unknown role \"bot\""),
        (&message(r#""role": "assistant", "text": "a""#), "no content"),
        (&message(r#""role": "user", "content": [{"type": "image"}]"#), "not text"),
        (&message(r#""role": "assistant", "function_call": {"arguments": "{"}"#), "not JSON"),
        (r#"{"conversations": []}"#, "no messages"),
        (r#"{"prompt": "a", "instruction": "b", "output": "c"}"#, "\"prompt\" or \"instruction\""),
        (r#"{"prompt": "a", "completion": 1.50}"#, "\"completion\" is not text"),
        (r#"{"messages": "[{'role': 'user'}]"}"#, "not JSON"),
        (r#"{"prompt": "a", "chosen": "b", "rejected": "c"}"#, "preference row"),
        (r#"{"prompt": "a", "completion": "b", "label": false}"#, "preference row"),
        (r#"{"messages": [{"role": "user", "content": "a"}], "label": true}"#, "preference row"),
    ] {
        job.write("rows.jsonl", format!("{{\"text\": \"a\"}}\n\n{row}\nalso bad\n"));
        let error = refused(job.load(&[]), problem, "");
        assert!(error.problem.contains("rows.jsonl:3: "), "{error}");
    }
}

#[test]
fn a_tokenizer_larger_than_the_model_is_refused() {
    let job = Job::base();
    job.write("rows.jsonl", r#"{"text": "z"}"#);
    let limits = Limits { vocab_size: 50, ..LIMITS };
    let result = job.loader().load(&job.recipe(&[]).unwrap(), &job.path("model"), limits, |_| ());
    refused(result, "rows.jsonl:1: token 96 is outside", "tokenizer");
}

#[test]
fn files_are_read_in_order_however_they_were_saved() {
    let job = Job::bare();
    let line = |row: u32| format!("{{\"input_ids\": [{}, {}]}}\r\n", row / 100, row % 100);
    job.write("a", format!("\u{FEFF}{}\r\n", (0..5000).map(line).collect::<String>()));
    job.write("b", line(5000).trim());
    job.write("job.toml", "model.path = 'model'\ndata.train = ['a', 'b']");
    let dataset = job.load(&[]).unwrap();
    let rows = dataset.examples().map(|e| e.input_ids[0] * 100 + e.input_ids[1]);
    assert!(rows.eq(0..=5000));
}

#[test]
fn text_is_split_as_transformers_class_splits_it() {
    let job = Job::base();
    let show = |tokenizer: &serde_json::Value, config, text: &str| {
        job.write("model/tokenizer.json", tokenizer.to_string());
        job.configure(config);
        job.show(json!({ "text": text }), &[])
    };
    let mut digits = tokenizer();
    digits["pre_tokenizer"] = json!({ "type": "Sequence", "pretokenizers": [
        { "type": "Digits", "individual_digits": true },
        { "type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true },
    ]});
    let length = |config| {
        show(&digits, config, "a  1");
        job.load(&[]).unwrap().counts().tokens
    };
    assert_eq!((length(json!({})), length(json!({ "tokenizer_class": "GPT2Tokenizer" }))), (5, 6));

    let mut pieces = tokenizer();
    pieces["model"]["byte_fallback"] = json!(true);
    pieces["normalizer"] = json!({ "type": "Prepend", "prepend": "▁" });
    let class = |legacy| json!({ "tokenizer_class": "LlamaTokenizerFast", "legacy": legacy });
    assert_eq!(show(&pieces, class(true), "a<end>a"), "«<bos>▁a<end>▁a<eos>»");
    assert_eq!(show(&pieces, class(false), "a<end>a"), "«<bos>▁a<end>a<eos>»");
}

#[test]
fn a_damaged_row_is_refused_or_well_formed() {
    let job = Job::with_template(TEMPLATE);
    let rows = [
        chat(&["a question to ask", "an answer to give", "", "é"]),
        json!({ "input_ids": [1, 2, 3], "labels": [-100, 2, 3] }),
        json!({ "prompt": "a", "completion": "b", "tools": "[{}]" }),
    ];
    let text: String = rows.iter().map(|row| format!("{row}\n")).collect();
    let mut loaded = 0;
    for bytes in damaged(&text, 400) {
        job.write("rows.jsonl", bytes);
        match job.load(&[]) {
            Ok(dataset) => {
                let sound =
                    |e: &Example| e.input_ids.len() == e.labels.len() && e.target_tokens() > 0;
                assert!(all(&dataset).iter().all(sound));
                loaded += 1;
            }
            Err(error) => assert!(error.problem.contains("rows.jsonl"), "{error}"),
        }
    }
    assert!(loaded > 20, "{loaded}");
}

#[test]
fn what_a_row_would_lose_is_told() {
    let job = Job::with_template(TEMPLATE);
    let dolly = [json!({ "instruction": "q", "context": "c", "response": "a" })];
    refused(job.dataset(&dolly, &[]), "no \"completion\"", "input = \"context\"");
    let halves = "data.columns.completion=response";
    warned(&job.dataset(&dolly, &[halves]).unwrap(), &["\"context\" is left out"]);
    warned(&job.dataset(&dolly, &[halves, "data.columns.input=context"]).unwrap(), &[]);
    warned(&job.dataset(&[chat(&["q", ""])], &[]).unwrap(), &["is empty"]);

    let mut row = chat(&["q", "a"]);
    row["chat_template_kwargs"] = json!({ "think": false });
    warned(&job.dataset(std::slice::from_ref(&row), &[]).unwrap(), &[]);
    let thinker = Job::with_template(&format!("{{% if think %}}!{{% endif %}}{TEMPLATE}"));
    refused(thinker.dataset(&[row], &[]), "set think to false", "model.template_args");
    warned(&thinker.load(&["model.template_args.think=false"]).unwrap(), &[]);

    job.write("list.md", "[\"a\"] is a list.");
    assert_eq!(
        job.load(&[
            &format!("data.train={}", job.path("list.md").display()),
            "data.columns.text=text"
        ])
        .unwrap()
        .counts()
        .examples,
        1
    );
}
