//! `hasten export`: from a model or an adapter to a GGUF file, and a Modelfile for Ollama.

mod go_template;
mod modelfile;
mod partial_file;
mod template;

use std::io::Write;
use std::path::{Path, PathBuf};

use clap::{Args, ValueEnum};
use hasten::internal::format_bytes;
use hasten::{Result, refuse};
use hasten_models::{Gguf, GgufDType, GgufModel, GgufPrompt, Hub, hub_error, is_model_file};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use serde_json::json;

use self::partial_file::{PartialFile, remove_on_signal};
use self::template::Template;
use crate::finetune::announce::say;
use crate::implementation_flags::RevisionFlag;

/// The command's flags.
#[derive(Debug, Args)]
#[command(about = None, long_about = None)]
pub struct Export {
    /// A model or an adapter: its folder or Hub id. An adapter is merged into its model
    #[arg(long)]
    model: String,
    #[command(flatten)]
    revision: RevisionFlag,
    /// The file's format
    #[arg(long, default_value = "gguf")]
    format: Format,
    /// The type of the matrices [default: that of a 16-bit model, and f32 for an adapter or any other model]
    #[arg(long)]
    dtype: Option<DTypeChoice>,
    /// The file to write. Ollama's Modelfile goes beside it
    #[arg(long, value_name = "FILE")]
    output: PathBuf,
    /// Replace the file and its Modelfile
    #[arg(long)]
    overwrite: bool,
    /// Print the result as one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Format {
    Gguf,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum DTypeChoice {
    #[value(alias = "fp32")]
    F32,
    #[value(alias = "fp16")]
    F16,
    Bf16,
    #[value(name = "q8_0", alias = "Q8_0")]
    Q8_0,
}

impl From<DTypeChoice> for GgufDType {
    fn from(choice: DTypeChoice) -> Self {
        match choice {
            DTypeChoice::F32 => Self::F32,
            DTypeChoice::F16 => Self::F16,
            DTypeChoice::Bf16 => Self::Bf16,
            DTypeChoice::Q8_0 => Self::Q8_0,
        }
    }
}

impl Export {
    /// Gives what to print.
    pub fn run(&self) -> Result<String> {
        let Format::Gguf = self.format;
        let file_name = self.file_name()?;
        let modelfile_path = modelfile::path_for(&self.output, file_name);
        self.check_destination(&self.output)?;
        self.check_destination(&modelfile_path)?;

        // All that can be refused without the weights comes before their download.
        self.revision.check(&self.model)?;
        if Path::new(&self.model).join("rank-00000.safetensors").exists() {
            refuse!("{} is a checkpoint. `hasten merge-weights` makes a model of it.", self.model);
        }
        let model = GgufModel::open(&Hub::from_env().map_err(hub_error)?, &self.revision.name_of(&self.model))?;
        let mut template = Template::new(model.pretrained())?;
        let vocabulary = model.vocabulary(GgufPrompt { kind: template.kind, sample: &template.sample()? })?;
        template.fit_to(&vocabulary);
        let modelfile = modelfile::text(file_name, &model, &template, &vocabulary)?;
        for notice in model.notices().iter().chain(&vocabulary.notices) {
            say(format_args!("Notice: {notice}"));
        }

        let name = file_name.strip_suffix(".gguf").unwrap_or(file_name);
        let gguf = model.plan(name, &vocabulary, &template.sources, self.dtype.map(GgufDType::from))?;
        self.announce_dtype(&gguf);
        self.write(&gguf, &modelfile, &modelfile_path)?;

        let output = self.output.display().to_string();
        let modelfile_path = modelfile_path.display().to_string();
        let dtype = gguf.dtype().to_string();
        if self.json {
            let result = json!({ "output": output, "modelfile": modelfile_path, "dtype": dtype, "bytes": gguf.size() });
            return Ok(result.to_string());
        }
        Ok(format!("Wrote {output} ({dtype}, {}), and {modelfile_path} for Ollama", format_bytes(gguf.size())))
    }

    fn file_name(&self) -> Result<&str> {
        let output = self.output.display();
        if self.output.is_dir() || output.to_string().ends_with('/') {
            refuse!(
                "{output} is a folder. Name a file as --output, such as {}.",
                self.output.join("model.gguf").display()
            );
        }
        let name = self.output.file_name().and_then(|name| name.to_str());
        // Ollama drops such characters as it reads the Modelfile.
        let is_unusual = |character: char| character.is_control() || (character.is_whitespace() && character != ' ');
        let Some(name) = name.filter(|name| !name.contains('"') && !name.contains(is_unusual)) else {
            refuse!("a Modelfile cannot name {output}. Choose an --output with no quotes and no control characters.");
        };
        if is_model_file(name) || name.ends_with(".safetensors") {
            refuse!("{name} is the name of a model's own file. Choose an --output that ends with .gguf.");
        }
        Ok(name)
    }

    fn check_destination(&self, path: &Path) -> Result<()> {
        if path.exists() && !path.is_file() {
            refuse!("{} is not a plain file. Choose another --output.", path.display());
        }
        if path.symlink_metadata().is_ok() && !self.overwrite {
            refuse!("{} already exists. Choose another --output, or pass --overwrite.", path.display());
        }
        Ok(())
    }

    fn announce_dtype(&self, gguf: &Gguf) {
        if self.dtype.is_none() && gguf.dtype() == GgufDType::F32 {
            say("Notice: the weights are written in f32, which keeps all of the tuning. --dtype f16 halves the file");
        }
        if gguf.num_unquantized() > 0 {
            let count = gguf.num_unquantized();
            say(format_args!(
                "Notice: q8_0 needs rows of a multiple of 32 weights, so {count} of the matrices are in f16"
            ));
        }
    }

    /// Neither file is replaced until both are whole.
    fn write(&self, gguf: &Gguf, modelfile: &str, modelfile_path: &Path) -> Result<()> {
        let mut gguf_file = PartialFile::create(&self.output, gguf.size())?;
        let mut modelfile_file = PartialFile::create(modelfile_path, modelfile.len() as u64)?;
        remove_on_signal([&gguf_file, &modelfile_file])?;
        modelfile_file.file.write_all(modelfile.as_bytes())?;

        let style = ProgressStyle::with_template("{wide_bar} {decimal_bytes}, {eta} left");
        let style = style.unwrap_or_else(|_| ProgressStyle::default_bar());
        let progress = ProgressBar::new(gguf.size()).with_style(style).with_finish(ProgressFinish::AndClear);
        gguf.write(&mut progress.wrap_write(&mut gguf_file.file))?;
        gguf_file.finish(self.overwrite)?;
        modelfile_file.finish(self.overwrite)
    }
}
