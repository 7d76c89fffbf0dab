//! Each turn's reasoning is trained once, on the prompt that the turn would have in use.

use serde_json::{Value, json};

use crate::fixture::*;

/// Keeps reasoning only after the last question.
const LATEST: &str = "{% set ns = namespace(last=0) %}{% for m in messages %}\
    {% if m.role == 'user' %}{% set ns.last = loop.index %}{% endif %}{% endfor %}\
    {% for m in messages %}<turn>{{ m.role[0] }}:\
    {% if m.reasoning_content and loop.index > ns.last %}({{ m.reasoning_content }}){% endif %}\
    {{ m.content }}<end>{% endfor %}{% if add_generation_prompt %}<turn>a:{% endif %}";

/// Strips all reasoning, and ends its prompt with `opening`.
fn stripping(opening: &str) -> Job {
    Job::with_template(&format!(
        "{{% for m in messages %}}<turn>{{{{ m.role[0] }}}}:{{{{ m.content.split('</think>')[-1] | trim }}}}<end>\
         {{% endfor %}}{{% if add_generation_prompt %}}<turn>a:{opening}{{% endif %}}"
    ))
}

fn reasoned(turns: &[&str], thoughts: &[(usize, &str)]) -> Value {
    let mut row = chat(turns);
    thoughts
        .iter()
        .for_each(|(at, thought)| row["messages"][at]["reasoning_content"] = json!(thought));
    row
}

#[test]
fn an_earlier_turn_gets_an_example_that_ends_with_it() {
    // The first thought is in the text all the same, as the answer.
    let mut row =
        reasoned(&["q", "x", "7", "b", "r", "c", "s", "d"], &[(1, "x"), (3, "y"), (7, "z")]);
    row["messages"][2]["role"] = json!("tool");
    let dataset = Job::with_template(LATEST).dataset(&[row], &[]).unwrap();
    assert_eq!(
        texts(&dataset),
        [
            "<turn>u:q<end><turn>a:«(x)x<end>»<turn>t:7<end><turn>a:«(y)b<end>»",
            "<turn>u:q<end><turn>a:x<end><turn>t:7<end><turn>a:b<end><turn>u:r<end><turn>a:«c<end>»\
             <turn>u:s<end><turn>a:«(z)d<end>»",
        ]
    );
    warned(&dataset, &[]);
}

#[test]
fn a_turn_that_is_context_gets_none_and_a_rows_examples_stay_together() {
    let job = Job::with_template(LATEST);
    let mut row = reasoned(&["q", "a", "r", "b"], &[(1, "x"), (3, "y")]);
    let rows = [row.clone(), reasoned(&["s", "c", "t", "d"], &[(1, "x"), (3, "y")])];
    let dataset = job.dataset(&rows, &["data.eval_share=0.5"]).unwrap();
    assert_eq!((dataset.examples().len(), dataset.held_out().len()), (2, 2));
    row["messages"][1]["weight"] = json!(0);
    assert_eq!(job.show(row, &[]), "<turn>u:q<end><turn>a:a<end><turn>u:r<end><turn>a:«(y)b<end>»");
}

#[test]
fn reasoning_that_a_template_always_strips_follows_its_prompt() {
    let in_field = reasoned(&["q", "a", "r", "b"], &[(1, "x"), (3, "y")]);
    let inline = chat(&["q", "<think>x</think>a", "r", "y\n</think>\n\nb"]);
    for (opening, block) in
        [("<think>\n", "<think>\n«_\n</think>\n\n"), ("", "«<think>\n_\n</think>\n\n")]
    {
        for row in [&in_field, &inline] {
            let dataset = stripping(opening).dataset(std::slice::from_ref(row), &[]).unwrap();
            let expected = [
                format!("<turn>u:q<end><turn>a:{}a<end>»", block.replace('_', "x")),
                format!(
                    "<turn>u:q<end><turn>a:a<end><turn>u:r<end><turn>a:{}b<end>»",
                    block.replace('_', "y")
                ),
            ];
            assert_eq!(texts(&dataset), expected);
            warned(&dataset, &[]);
        }
    }
    let plain = [chat(&["q", "a"])];
    warned(
        &stripping("<think>\n").dataset(&plain, &[]).unwrap(),
        &["ends each prompt with <think>"],
    );
}

#[test]
fn an_empty_block_after_a_prompt_that_opens_reasoning_is_reported_until_thinking_is_off() {
    let job = Job::with_template(
        "{% for m in messages %}<turn>{{ m.role[0] }}:\
         {% if m.role == 'assistant' %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}{{ m.content }}<end>\
         {% endfor %}{% if add_generation_prompt %}<turn>a:{{ '<think>\\n' }}\
         {% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}",
    );
    let rows = [chat(&["q", "a"])];
    warned(&job.dataset(&rows, &[]).unwrap(), &["ends each prompt with <think>"]);
    warned(&job.dataset(&rows, &["model.template_args={enable_thinking=false}"]).unwrap(), &[]);
}

#[test]
fn the_last_answer_follows_the_empty_thought_that_ends_its_prompt() {
    let job = stripping("{{ '<|channel>thought\\n<channel|>' }}");
    let dataset = job.dataset(&[chat(&["q", "a", "r", "<|b"])], &[]).unwrap();
    assert_eq!(
        texts(&dataset),
        [
            "<turn>u:q<end><turn>a:«a<end>»<turn>u:r<end><turn>a:<|channel>thought\n<channel|>«<|b<end>»"
        ]
    );
    warned(&dataset, &[]);
}

#[test]
fn reasoning_that_has_no_place_is_reported() {
    let rows = [reasoned(&["q", "a"], &[(1, "x")])];
    for job in [Job::with_template(TEMPLATE), stripping("<think></think>")] {
        warned(&job.dataset(&rows, &[]).unwrap(), &["leaves out the reasoning"]);
    }
}

#[test]
fn a_column_of_reasoning_is_refused_until_it_is_named() {
    let job = Job::with_template(LATEST);
    for name in ["Complex_CoT", "deepseek_reasoning", "chainOfThought", "thinking"] {
        let rows = [json!({ "prompt": "q", name: "So 2", "completion": "a" })];
        refused(
            job.dataset(&rows, &[]),
            "may be the answer's reasoning",
            &format!("reasoning = {name:?}"),
        );
        let named = job.load(&[&format!("data.columns.reasoning={name}")]).unwrap();
        assert_eq!(texts(&named), ["<turn>u:q<end><turn>a:«(So 2)a<end>»"]);
        warned(&job.load(&[&format!("data.columns.ignore={name}")]).unwrap(), &[]);
    }
    let in_tags = "<bos>q«<think>\nSo 2\n</think>\n\na<eos>»";
    let row = json!({ "prompt": "q", "why": "So 2", "completion": "a" });
    assert_eq!(Job::base().show(row, &["data.columns.reasoning=why"]), in_tags);
    let setting = [json!({ "prompt": "q", "reasoning": "on", "completion": "a" })];
    warned(&job.dataset(&setting, &[]).unwrap(), &["\"reasoning\" is left out"]);
}

/// As DeepSeek's: any content hides a call, and the turn after a result has no opening.
fn calling(opening: &str) -> Job {
    Job::with_template(&format!(
        "{{% for m in messages %}}\
         {{% if m.role != 'assistant' %}}<turn>{{{{ m.content }}}}<end>\
         {{% elif m.content is none %}}{{{{ m.tool_calls[0].function | tojson }}}}<end>\
         {{% else %}}{{{{ m.content.split('</think>')[-1] | trim }}}}<end>{{% endif %}}{{% endfor %}}\
         {{% if add_generation_prompt and messages[-1].role == 'user' %}}{opening}{{% endif %}}"
    ))
}

#[test]
fn reasoning_in_tags_does_not_hide_a_call() {
    let mut row = chat(&["q", "<think>x</think>"]);
    row["messages"][1]["tool_calls"] = json!([{ "function": { "name": "f", "arguments": {} } }]);
    assert_eq!(
        calling("<think>").show(row, &[]),
        r#"<turn>q<end><think>«x</think>{"name": "f", "arguments": {}}<end>»"#
    );
}

#[test]
fn a_prompt_that_rules_reasoning_out_does_so_after_a_result_too() {
    let mut row = reasoned(&["q", "a", "7", "b"], &[(3, "y")]);
    row["messages"][2]["role"] = json!("tool");
    let dataset = calling("</think>").dataset(&[row], &[]).unwrap();
    assert_eq!(texts(&dataset), ["<turn>q<end>«a<end>»<turn>7<end>«b<end>»"]);
    assert!(
        dataset.warnings().iter().any(|it| it.to_string().contains("leaves out the reasoning"))
    );
}

#[test]
fn an_answer_that_the_template_would_cut_at_a_tag_is_refused() {
    let in_field = reasoned(&["q", "Say </think> now"], &[(1, "x")]);
    for row in [in_field, chat(&["q", "<think>x</think>Say </think> now"])] {
        refused(
            stripping("<think>").dataset(&[row], &[]),
            "message 2: the chat template cuts",
            "spell",
        );
    }
}

#[test]
fn reasoning_is_found_where_gateways_put_it() {
    let job = Job::with_template(LATEST);
    for (key, value) in [
        ("reasoning_details", json!([{ "type": "reasoning.text", "text": "It is so." }])),
        ("thinking_blocks", json!([{ "type": "thinking", "thinking": "It is so." }])),
        ("additional_kwargs", json!({ "reasoning_content": "It is so." })),
    ] {
        let mut row = chat(&["q", "a"]);
        row["messages"][1][key] = value;
        let dataset = job.dataset(&[row], &[]).unwrap();
        assert_eq!(texts(&dataset), ["<turn>u:q<end><turn>a:«(It is so.)a<end>»"]);
        warned(&dataset, &[]);
    }
    let steps = json!({ "prompt": "q", "cot": ["So", "thus"], "completion": "a" });
    assert!(job.show(steps, &["data.columns.reasoning=cot"]).contains("(So\nthus)"));
}
