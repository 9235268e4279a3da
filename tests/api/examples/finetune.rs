//! The `finetune` example. It seeds the default generators, so each test has a process of its own.

use std::fs;
use std::path::PathBuf;

use candle_accelerator::distributed::{self, Communicator};
use candle_core::{DType, Device};
use clap::Parser;
use serde_json::json;
use tempfile::TempDir;

use super::source::finetune::args::Args;
use super::source::finetune::data::{Data, Sequence};
use super::source::finetune::history::History;
use super::source::finetune::run::finetune;
use super::source::llm::pretrained::Pretrained;
use super::source::llm::scheme::Scheme;
use super::source::llm::text;
use super::source::llm_fp8::model::Model;
use super::source::llm_fp8::run;
use super::tiny_llama;
use crate::support::*;

/// A model's folder, which also holds a text and what is trained.
struct Setup(TempDir);

impl Setup {
    fn new() -> Result<Self> {
        let (folder, _) = tiny_llama()?;
        fs::write(folder.path().join("text.txt"), "a b c d ".repeat(40))?;
        Ok(Self(folder))
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn args(&self, data: &str, output: &str, flags: &str) -> Args {
        let [data, model, output] =
            [data, "", output].map(|name| self.path(name).display().to_string());
        let fixed = [
            "finetune",
            &data,
            "--model",
            &model,
            "--output",
            &output,
            "--length=8",
        ];
        Args::parse_from(fixed.into_iter().chain(flags.split_whitespace()))
    }

    fn run(&self, world: &Communicator, output: &str, flags: &str) -> Result<History> {
        finetune(
            &self.args(
                "text.txt",
                output,
                &format!("--batch=3 --learning-rate=0.03 {flags}"),
            ),
            world,
        )?;
        world.barrier()?;
        History::read(&self.path(output), usize::MAX)
    }

    fn sequences(&self, file: &str, content: &str) -> Result<Vec<Sequence>> {
        fs::write(self.path(file), content)?;
        let (args, model) = (
            self.args(file, "out", "--in-order --validation=0"),
            Pretrained::open(self.0.path())?,
        );
        let data = Data::new(&text::read(&args.data)?, &model, &args);
        Ok(data.map_err(|error| anyhow::anyhow!("{error:#}"))?.training)
    }
}

fn alone(device: &Device) -> Result<Communicator> {
    Ok(Communicator::new(&distributed::Config::default(), device)?)
}

#[needs(gpu)]
#[test]
fn it_learns_resumes_exactly_and_writes_what_it_learnt() {
    on_cpu_and_gpu(|device| {
        let (setup, world) = (Setup::new()?, alone(device)?);
        let modes = [
            "",
            "--lora=4 --recompute --micro-batch=2",
            "--precision=fp8",
            "--lora=4 --precision=bf16",
        ];
        for (index, mode) in modes.into_iter().enumerate() {
            let (flags, [whole, parts]) = (
                format!("--steps=10 {mode}"),
                ["whole", "parts"].map(|name| format!("{name}{index}")),
            );
            let history = setup.run(&world, &whole, &flags)?;
            let [before, after] = [0, 1].map(|index| history.validation[index].1.unwrap());
            assert!(after < 0.8 * before, "{mode}: {history:?}");
            assert!(
                fs::read_to_string(setup.path(&whole).join("loss.svg"))?.contains("validation")
            );
            assert_eq!(
                setup.path(&whole).join("adapter").exists(),
                mode.contains("lora")
            );

            let written = Model::new(
                Pretrained::open(&setup.path(&whole))?,
                DType::F32,
                &Device::Cpu,
            );
            let loss = run::loss(&written, Scheme::Original, &[0, 1, 2, 3, 0, 1, 2, 3, 0], 8)?;
            assert!(loss < f64::from(0.8 * before), "{mode}: {loss}");

            setup.run(&world, &parts, &format!("{flags} --stop-after=4"))?;
            assert!(!setup.path(&parts).join("model.safetensors").exists());
            assert_eq!(
                setup
                    .run(&world, &parts, &format!("{flags} --resume"))?
                    .training,
                history.training
            );
            let [whole, parts] =
                [whole, parts].map(|name| fs::read(setup.path(&name).join("model.safetensors")));
            assert!(whole? == parts?, "{mode}");
        }
        Ok(())
    });
}

#[needs(two_gpus)]
#[test]
fn two_ranks_have_the_losses_of_one() {
    Process::with_gpus(2).run(|| {
        let setup = &Setup::new()?;
        let expected = setup.run(&alone(&Device::Cpu)?, "one", "--steps=4")?;
        let histories = std::thread::scope(|scope| {
            let rank = |world| scope.spawn(move || setup.run(&world, "two", "--steps=4"));
            let ranks = Vec::from_iter(Communicator::for_devices([0, 1])?.into_iter().map(rank));
            ranks
                .into_iter()
                .map(|rank| rank.join().unwrap())
                .collect::<Result<Vec<_>>>()
        })?;
        let losses = |history: &History| [&history.training[..], &history.validation].concat();
        assert_eq!(losses(&histories[0]).len(), 6);
        for (got, expected) in losses(&histories[0]).into_iter().zip(losses(&expected)) {
            assert!(
                (got.1.unwrap() - expected.1.unwrap()).abs() < 1e-4,
                "{got:?} for {expected:?}"
            );
        }
        Ok(())
    });
}

#[test]
fn a_mistake_is_named_and_loses_nothing() {
    Process::new().run(|| {
        let (setup, world) = (Setup::new()?, alone(&Device::Cpu)?);
        let run = |output, flags| {
            setup
                .run(&world, output, flags)
                .map_err(|error| format!("{error:#}"))
        };
        assert_fails(run("out", "--resume"), &["no checkpoint"]);
        assert_fails(run("out", "--lora=2 --layers=q_prj"), &["q_prj", "q_proj"]);
        assert_fails(run("out", "--validation=1"), &["--validation"]);
        assert_fails(run("", "--steps=1"), &["not empty"]);
        run("out", "--steps=3 --stop-after=1").unwrap();
        assert_fails(run("out", "--steps=3"), &["not empty", "--resume"]);
        assert_fails(
            run("out", "--steps=4 --resume"),
            &["other data or settings"],
        );
        assert_eq!(run("out", "--steps=3 --resume").unwrap().training.len(), 3);
        Ok(())
    });
}

#[test]
fn each_kind_of_record_becomes_the_right_tokens() -> Result<()> {
    let setup = Setup::new()?;
    let chat =
        json!({"messages": [{"role": "a", "content": " b "}, {"role": "c", "content": "a"}]});
    assert_fails(
        setup.sequences("data.jsonl", &chat.to_string()),
        &["line 1", "no chat template"],
    );
    let template =
        "{% for m in messages %}{{ m.role }} {{ m.content.strip() }} {{ eos_token }} {% endfor %}";
    fs::write(
        setup.path("tokenizer_config.json"),
        json!({"eos_token": "d", "chat_template": template}).to_string(),
    )?;

    let lines = [
        json!({"text": "b a", "id": 7}),
        json!({"prompt": "a b ", "completion": "c"}),
        chat,
        json!({"text": ""}),
    ];
    let expected = [
        (vec![1, 0, 3], 1),
        (vec![0, 1, 2, 3], 2),
        (vec![0, 1, 3, 2, 0, 3], 1),
    ];
    let expected = expected.map(|(tokens, given)| Sequence { tokens, given });
    let clean = lines.map(|line| line.to_string()).join("\n");
    for content in [
        clean.clone(),
        format!("[{}]", clean.replace('\n', ",\n")),
        format!("\u{feff}{}\r\n\r\n", clean.replace('\n', " \r\n\r\n")),
    ] {
        assert_eq!(setup.sequences("DATA.JSONL", &content)?, expected);
    }
    let windows = setup.sequences("data.txt", &"a b c ".repeat(4))?;
    assert_eq!(
        Vec::from_iter(windows.iter().map(Sequence::target_count)),
        [8, 3]
    );

    for (content, words) in [
        (
            "{\"text\": \"a b\"}\n\n{\"text\": ",
            &["line 3", "JSON"][..],
        ),
        ("{\"body\": \"a b\"}", &["line 1", "body", "`text`"]),
        ("{\"messages\": [{\"from\": \"a\"}]}", &["`role`"]),
        (
            "{\"prompt\": \"a a a a a a a a a a \", \"completion\": \"b\"}",
            &["nothing to learn"],
        ),
        ("", &["nothing to learn"]),
    ] {
        assert_fails(setup.sequences("data.jsonl", content), words);
    }
    Ok(())
}
