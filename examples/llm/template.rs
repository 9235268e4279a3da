//! How a model writes down a chat, and how it ends a text.

use anyhow::{Context, Result};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, Error, ErrorKind};
use serde_json::{Value, json};

use super::pretrained::Pretrained;
use super::text;

const NAME: &str = "chat_template";

pub struct Template {
    /// With the chat template, if the model has one that can be read.
    jinja: Result<Environment<'static>>,
    /// The tokenizer's settings.
    settings: Value,
}

impl Template {
    pub fn of(model: &Pretrained) -> Result<Self> {
        let present = |file| Some(model.folder.join(file)).filter(|path| path.exists());
        let settings = present("tokenizer_config.json")
            .map_or(Ok(Value::Null), |path| text::read_json(&path))?;
        let source = match present("chat_template.jinja") {
            Some(path) => Some(text::read(&path)?),
            None => settings[NAME].as_str().map(str::to_owned),
        };
        let source = source.context("the model has no chat template, so give it plain text");
        Ok(Self {
            jinja: source.and_then(environment),
            settings,
        })
    }

    pub fn end_token(&self, model: &Pretrained) -> Option<u32> {
        let named = self
            .special("eos_token")
            .and_then(|token| model.tokenizer.token_to_id(token));
        named.or(model.config.end_tokens().first().copied())
    }

    /// `record` has the `messages`, and perhaps the `tools`. With `awaits_reply`, the text ends where the model's turn starts.
    pub fn render(&self, record: &Value, awaits_reply: bool) -> Result<String> {
        let jinja = self
            .jinja
            .as_ref()
            .map_err(|cause| anyhow::anyhow!("{cause:#}"))?;
        let context = json!({
            "messages": record["messages"],
            "tools": record["tools"],
            "add_generation_prompt": awaits_reply,
            "bos_token": self.special("bos_token").unwrap_or_default(),
            "eos_token": self.special("eos_token").unwrap_or_default(),
        });
        Ok(jinja.get_template(NAME)?.render(Serde(context))?)
    }

    fn special(&self, name: &str) -> Option<&str> {
        let token = &self.settings[name];
        token.as_str().or(token["content"].as_str())
    }
}

/// With the settings that transformers gives Jinja.
fn environment(source: String) -> Result<Environment<'static>> {
    let mut jinja = Environment::new();
    jinja.set_syntax(
        SyntaxConfig::builder()
            .trim_blocks(true)
            .lstrip_blocks(true)
            .build()?,
    );
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_function("raise_exception", |reason: String| {
        Err::<(), _>(Error::new(ErrorKind::InvalidOperation, reason))
    });
    jinja.add_template_owned(NAME, source)?;
    Ok(jinja)
}
