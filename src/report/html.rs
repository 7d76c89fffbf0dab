//! A run's `report.html`: one file, with no script and nothing to fetch.

use rpipe_recipes::Objective;

use super::chart::{Curve, Scale, chart};
use super::resources;
use super::text::{count, counted, escape, figure, file_name, percent};
use crate::job::Job;
use crate::job::estimate::human_time;
use crate::results::Trace;
use crate::results::answers::Answer;
use crate::saved::history::{Evaluated, History, SampleAnswers};
use crate::saved::series::Series;

const STYLE: &str = include_str!("style.css");
/// How much of the end of a prompt is shown.
const PROMPT_CHARACTERS: usize = 1200;

/// With no `trace`, the timeline is the plan's.
pub(crate) fn html(job: &Job, history: &History, trace: Option<&Trace>) -> String {
    let recipe = job.recipe();
    let name = escape(file_name(&recipe.output_dir().to_string_lossy()));
    let what = if recipe.trains_adapter() { "A LoRA adapter for" } else { "A full fine-tune of" };
    let model = escape(&recipe.0.model.path.to_string());
    let faults = faults(history);
    let tiles = tiles(job, history);
    let curves = curves(recipe.0.train.objective, history);
    let samples = samples(history);
    let time = resources::time(&job.estimate, trace);
    let memory = resources::memory(&job.estimate);
    let plan = escape(&job.to_string());
    let recipe = escape(&recipe.to_toml());
    let version = env!("CARGO_PKG_VERSION");
    format!(
        r#"<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>{name} · rpipe</title>
<style>
{STYLE}</style>
</head>
<body>
<header><h1>{name}</h1><p>{what} <b>{model}</b></p></header>
{faults}<dl>{tiles}</dl>
<h2>Training</h2>
{curves}{samples}<h2>Where the workers' time goes</h2>
{time}<h2>Memory, as planned</h2>
{memory}<h2>Plan</h2>
<pre>{plan}</pre>
<h2>Recipe</h2>
<pre>{recipe}</pre>
<footer>rpipe {version}</footer>
</body>
</html>
"#
    )
}

fn faults(history: &History) -> String {
    let skipped = history.skipped;
    let diverged = history.has_diverged();
    let faults = [
        diverged
            .then(|| "The last step's loss is not finite: the run has probably diverged.".into()),
        (skipped > 0).then(|| {
            let steps = counted(skipped, "step");
            format!("The update was skipped in {steps}, as the gradient was not finite.")
        }),
        history.has_no_signal().then(|| {
            "The answers to each prompt all had the same reward, so nothing was learnt.".into()
        }),
    ];
    faults.into_iter().flatten().map(|fault| format!("<p class=\"alert\">{fault}</p>\n")).collect()
}

/// The run's figures at a glance.
fn tiles(job: &Job, history: &History) -> String {
    let tile = |name: &str, value: String, note: String| {
        format!("<div><dt>{name}</dt><dd>{value}</dd><dd class=\"note\">{note}</dd></div>\n")
    };
    let change = |name: &str, series: &Series, show: fn(Option<f64>) -> String| {
        let Some((first, last)) = series.first.zip(series.last) else { return String::new() };
        let from =
            if first == last { String::new() } else { format!("from {} ", show(first.figure)) };
        tile(name, show(last.figure), format!("{from}at step {}", count(first.step)))
    };
    let objective = job.recipe().0.train.objective;
    let Headline { name, training, held_out: of } = Headline::of(objective, history);
    let held_out = history.held_out(of);
    let mut tiles = change(&format!("Training {name}"), training, figure);
    if let Some(own) = &history.as_saved {
        let note = if job.recipe().trains_adapter() { "on the original base" } else { "as saved" };
        tiles += &tile(&format!("The result's held-out {name}"), figure(of(own)), note.into());
        tiles += &change(&format!("Held-out {name} in training"), &held_out, figure);
    } else {
        tiles += &change(&format!("Held-out {name}"), &held_out, figure);
    }
    let last = held_out.last.map(|last| last.step);
    if let Some(best) = history.best().filter(|best| Some(best.step) != last) {
        let note = format!("at step {}", count(best.step));
        tiles += &tile(&format!("Best held-out {name}"), figure(of(&best)), note);
    }
    tiles += &match objective {
        Objective::Sft => change("Held-out accuracy", &history.held_out(|it| it.accuracy), percent),
        Objective::Dpo | Objective::Kto => {
            change("Held-out reward accuracy", &history.held_out(|it| it.reward_accuracy), percent)
        }
        Objective::Grpo => change("Tokens an answer", &history.completion_tokens, figure),
    };
    let done = history.steps();
    tiles += &tile("Steps", count(done), format!("of {}", count(job.steps())));
    let tokens = history.tokens;
    let seconds = history.seconds;
    if seconds > 0.0 {
        tiles += &tile("Time", human_time(seconds), format!("for {}", counted(tokens, "token")));
        let planned = format!("{} planned", figure(Some(job.estimate.tokens_per_second())));
        tiles += &tile("Tokens a second", figure(Some(tokens as f64 / seconds)), planned);
    }
    tiles
}

/// The figure that says most about a run.
struct Headline<'a> {
    name: &'static str,
    training: &'a Series,
    held_out: fn(&Evaluated) -> Option<f64>,
}

impl<'a> Headline<'a> {
    fn of(objective: Objective, history: &'a History) -> Self {
        match objective {
            Objective::Grpo => {
                Self { name: "reward", training: &history.reward, held_out: |it| it.reward }
            }
            _ => Self { name: "loss", training: &history.loss, held_out: |it| it.loss },
        }
    }
}

fn samples(history: &History) -> String {
    let answer = |label: &str, answer: &Answer| {
        let cut = if answer.complete { "" } else { ", cut off" };
        format!("<div><p class=\"note\">{label}{cut}</p><p>{}</p></div>", escape(&answer.text))
    };
    let sample = |SampleAnswers { prompt, before, after }: &SampleAnswers| {
        let skipped = prompt.chars().count().saturating_sub(PROMPT_CHARACTERS);
        let start = if skipped > 0 { "…" } else { "" };
        let prompt = escape(&String::from_iter(prompt.chars().skip(skipped)));
        let [before, after] = [answer("Before", before), answer("After", after)];
        format!(
            "<div class=\"panel sample\"><p class=\"note\">{start}{prompt}</p>{before}{after}</div>\n"
        )
    };
    match String::from_iter(history.samples.iter().map(sample)) {
        none if none.is_empty() => none,
        all => format!("<h2>Answers to held-out prompts</h2>\n{all}"),
    }
}

fn curves(objective: Objective, history: &History) -> String {
    let both = |name, training, of: fn(&Evaluated) -> Option<f64>| {
        let curves = [
            Curve { name: "training", class: "blue", series: training },
            Curve { name: "held-out", class: "orange", series: &history.held_out(of) },
        ];
        chart(name, &curves, Scale::Fitted)
    };
    let Headline { training, held_out, .. } = Headline::of(objective, history);
    let loss =
        both(if objective == Objective::Grpo { "Reward" } else { "Loss" }, training, held_out);
    if loss.is_empty() {
        return "<p class=\"panel\">No step has ended.</p>\n".into();
    }
    let one =
        |name, class, series: &Series, scale| chart(name, &[Curve { name, class, series }], scale);
    let own = match objective {
        Objective::Sft => [
            one("Held-out loss", "orange", &history.held_out(held_out), Scale::Fitted),
            one(
                "Held-out token accuracy, %",
                "orange",
                &history.held_out(|it| Some(100.0 * it.accuracy?)),
                Scale::Fitted,
            ),
        ],
        Objective::Dpo | Objective::Kto => [
            both("Reward margin", &history.reward_margin, |it| it.reward_margin),
            both("Reward accuracy", &history.reward_accuracy, |it| it.reward_accuracy),
        ],
        Objective::Grpo => [
            one("Tokens an answer", "blue", &history.completion_tokens, Scale::FromZero),
            one(
                "Share of groups with equal rewards",
                "blue",
                &history.equal_groups,
                Scale::FromZero,
            ),
        ],
    };
    let others = [
        own.concat(),
        one("Learning rate", "blue", &history.learning_rate, Scale::FromZero),
        one("Gradient norm, before clipping", "blue", &history.grad_norm, Scale::Fitted),
        one("Tokens a second", "blue", &history.tokens_per_second, Scale::FromZero),
        one("Loss scale", "blue", &history.loss_scale, Scale::Fitted),
    ];
    format!("<div class=\"charts\">\n{loss}{}</div>\n", others.concat())
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::json;

    use super::*;
    use crate::{Recipe, Trainer};

    /// A tiny model's job, in which `name` is the model's folder, the run's and some of its text.
    fn job(folder: &Path, name: &str) -> Job {
        let reference = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/reference/mistral");
        std::os::unix::fs::symlink(reference.join("model"), folder.join(name)).unwrap();
        let mut recipe =
            Recipe::load(reference.join("recipe.toml"), &["hardware.devices=cpu"]).unwrap();
        recipe.0.model.path = rpipe_recipes::ModelPath::Folder(folder.join(name));
        recipe.0.output.dir = folder.join("runs").join(name);
        let mut job = Job::prepare(&recipe, |_| {}).unwrap();
        job.estimate.recipe.0.data.system = Some(format!("</pre>{name}"));
        job.estimate.recipe.0.model.template_args.insert(name.into(), name.into());
        job
    }

    fn assert_has(page: &str, parts: &[&str]) {
        for part in parts {
            assert!(page.contains(part), "no {part:?} in {page}");
        }
        assert!(["NaN", "inf%", "inf\"", "http:", "https:"].iter().all(|odd| !page.contains(odd)));
    }

    #[test]
    fn a_report_is_sound_from_before_the_first_step_and_users_text_stays_text() {
        let folder = tempfile::tempdir().unwrap();
        let job = job(folder.path(), "<script>\"&lt;\u{202e}\u{1b}");
        let mut trainer = Trainer::new(&job, |_| {}).unwrap();
        let page = html(&job, &History::default(), Some(&trainer.trace().unwrap()));
        assert_has(
            &page,
            &["No step has ended", "Planned", "A simulated step", "<b>RAM", "not used"],
        );
        assert_has(&page, &["<h1>&lt;script&gt;&quot;&amp;lt;\\u202E\\u001B</h1>", "&lt;/pre&gt;"]);
        assert!(!page.contains("<script") && !page.contains(['\u{202e}', '\u{1b}']));
        assert!(page.matches("</pre>").count() == 2 && !page.contains("Traced"));

        let handle = trainer.forward_backward(&job.batch(1), 0.0).unwrap();
        trainer.step().unwrap();
        handle.report().unwrap();
        let mut history = History::from_iter([
            json!({ "step": 0, "eval_loss": 2.0, "eval_accuracy": 0.5 }),
            json!({ "step": 1, "loss": 3.0, "grad_norm": 1.0, "learning_rate": 0.0, "tokens": 90, "seconds": 2.0 }),
        ]);
        let page = html(&job, &history, Some(&trainer.trace().unwrap()));
        assert_has(
            &page,
            &["Traced", "A traced step", "worker 0", "<dd>3.000", "<dd>45.00", "50.0%"],
        );
        assert_eq!(page.matches("role=\"img\"").count(), 6);
        assert!(!page.contains("class=\"alert\""));

        history.add(&json!({ "step": 2, "loss": null, "grad_norm": null, "skipped": true }));
        history.add(&json!({ "step": 2, "eval_loss": null, "eval_accuracy": null }));
        let page = html(&job, &history, None);
        assert_has(&page, &["diverged", "skipped in 1 step,", "Best held-out loss</dt><dd>2.000"]);
    }
}
