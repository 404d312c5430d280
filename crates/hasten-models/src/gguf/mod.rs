//! Export to GGUF, the format of llama.cpp and Ollama.
//!
//! [`GgufModel::open`] and [`GgufModel::vocabulary`] refuse what llama.cpp cannot run, and read no weights.
//! [`GgufModel::plan`] opens the weights, and gives a [`Gguf`], which knows its size and writes one tensor at a time.

mod decoder;
mod delta_net;
mod families;
mod file;
mod gpt2;
mod layout;
mod pieces;
mod pre_tokenizers;
mod rope;
mod tensor_names;
mod vocabulary;

use std::io::Write;

use hasten::{DType, Error, Problem, Remedy, Result, WeightSource, bug};
use hasten_hub::{Hub, TemplateSources};

use self::families::{Arch, FAMILIES};
pub use self::file::GgufDType;
use self::file::{Metadata, Q8_BLOCK, TensorInfo};
use self::layout::{GgufTensor, Layout, Source};
pub use self::vocabulary::{GgufPrompt, GgufVocabulary, PromptKind};
use crate::Pretrained;
use crate::architectures::decoder_reader;
use crate::json_config::JsonConfig;
use crate::merge::MergedWeights;
use crate::pretrained::ModelLocation;

/// The version of the layout of ggml's quantised blocks.
const QUANTIZATION_VERSION: u32 = 2;

/// A model or an adapter whose config llama.cpp can run.
pub struct GgufModel {
    pretrained: Pretrained,
    layout: Layout,
}

/// A file that is ready to be written.
pub struct Gguf<'a> {
    weights: MergedWeights<'a>,
    header: Vec<u8>,
    tensors: Vec<GgufTensor>,
    table: Vec<TensorInfo>,
    dtype: GgufDType,
}

fn cannot_export(model_name: &str, cause: &str) -> Error {
    Error::refused(format!(
        "{model_name} cannot be exported to GGUF: {cause}. Serve it with transformers or vLLM, which load what hasten \
         saves."
    ))
}

fn is_close(first: f64, second: f64) -> bool {
    (first - second).abs() <= 1e-6 * first.abs()
}

impl GgufModel {
    /// Opens a Hub id or a folder.
    pub fn open(hub: &Hub, name: &str) -> Result<Self> {
        let ModelLocation { base, config, .. } = ModelLocation::find(hub, name)?;
        let model_type = config.required("model_type", JsonConfig::string)?;
        let mut arch = arch_of(base.name(), &model_type)?;
        if let Some(text_config) = config.object("text_config")?
            && let Some(text_type) = text_config.string("model_type")?
        {
            arch = arch_of(base.name(), &text_type)?;
        }
        let pretrained = Pretrained::open(hub, name).map_err(|error| match error {
            Error::Refused(Problem { cause, remedy: Some(Remedy::UseTransformers), .. }) => {
                cannot_export(base.name(), cause.trim_end_matches('.'))
            }
            other => other,
        })?;

        let Pretrained { config, spec, .. } = &pretrained;
        let mut layout = Layout::new(arch, base.name());
        if let Some(read) = decoder_reader(&model_type) {
            let decoder = read(config)?;
            decoder::describe(&mut layout, &decoder)?;
            tensor_names::add_tensors(&mut layout, &decoder, spec)?;
        } else {
            gpt2::describe(&mut layout, config, spec)?;
        }
        layout.require(spec.tie_word_embeddings || !arch.is_always_tied(), "tie_word_embeddings")?;
        if pretrained.has_towers() {
            layout.notices.push("only the text model is exported, without the vision tower".to_owned());
        }
        let rules = pretrained.generation()?.rules_beside_sampling();
        if !rules.is_empty() {
            let rules = rules.join(", ");
            layout
                .notices
                .push(format!("a GGUF file cannot hold the generation config's {rules}, so its text can differ"));
        }
        Ok(Self { pretrained, layout })
    }

    /// The model, with its tokenizer.
    pub fn pretrained(&self) -> &Pretrained {
        &self.pretrained
    }

    /// Where llama.cpp will run the model otherwise than hasten does.
    pub fn notices(&self) -> &[String] {
        &self.layout.notices
    }

    /// The longest context with which llama.cpp computes short texts as hasten does, if a longer one changes them.
    pub fn exact_context(&self) -> Option<usize> {
        self.layout.exact_context
    }

    /// The tokenizer, set up for prompts of this kind.
    pub fn vocabulary(&self, prompt: GgufPrompt) -> Result<GgufVocabulary> {
        GgufVocabulary::new(&self.pretrained, prompt)
    }

    /// Opens the weights, which it downloads if need be. With no `dtype`, it takes the smallest that changes none.
    pub fn plan(
        &self,
        name: &str,
        vocabulary: &GgufVocabulary,
        templates: &TemplateSources,
        dtype: Option<GgufDType>,
    ) -> Result<Gguf<'_>> {
        let weights = MergedWeights::open(&self.pretrained)?;
        let mut tensors = self.layout.tensors.clone();
        tensors.extend(self.head(weights.stored.is_tied)?);
        let lossless = self.check_weights(&weights, &tensors)?;
        let dtype = dtype.unwrap_or(lossless);

        let mut metadata = Metadata::default();
        metadata.set("general.architecture", self.layout.arch.name());
        metadata.set("general.name", &vocabulary.general_name(name));
        metadata.set("general.file_type", &dtype.file_code());
        metadata.set("general.quantization_version", &QUANTIZATION_VERSION);
        metadata.add_section("general.sampling", &self.sampling()?);
        metadata.add_section(self.layout.arch.name(), &self.layout.keys);
        metadata.add_section("tokenizer.ggml", &vocabulary.keys);
        for (template, key) in [("default", "chat_template"), ("tool_use", "chat_template.tool_use")] {
            if let Some(source) = templates.get(template) {
                metadata.set(&format!("tokenizer.{key}"), source);
            }
        }
        let table: Vec<_> = tensors.iter().map(|tensor| table_row(tensor, dtype)).collect();
        Ok(Gguf { weights, header: file::header(&metadata, &table), tensors, table, dtype })
    }

    /// A file with no head ties it to the embedding table.
    fn head(&self, is_tied: bool) -> Result<Option<GgufTensor>> {
        let spec = &self.pretrained.spec;
        let arch = self.layout.arch;
        self.layout.require(is_tied || !arch.is_always_tied(), "lm_head, which differs from its embedding table")?;
        if is_tied && !arch.is_never_tied() {
            return Ok(None);
        }
        let name = if is_tied { spec.embedding_name() } else { spec.head_name() };
        let shape = vec![spec.vocab_size, spec.hidden_size];
        let source = Source::Parameter { name: name.to_owned(), shape, transforms: Vec::new() };
        Ok(Some(GgufTensor { name: "output.weight".to_owned(), source }))
    }

    /// Refuses a tensor that is missing, misshapen or left over, and gives the smallest type that holds them all.
    fn check_weights(&self, weights: &MergedWeights, tensors: &[GgufTensor]) -> Result<GgufDType> {
        let mut stored_types = Vec::new();
        for tensor in tensors {
            if let Source::Parameter { name, shape, .. } = &tensor.source {
                let stored_type = weights.stored.stored_type(name, shape)?;
                if tensor.is_large_matrix() {
                    stored_types.push(stored_type);
                }
            }
        }
        weights.stored.base.check_all_read()?;

        // An adapter's changes are often below the precision of 16 bits.
        let is_all = |dtype| self.pretrained.adapter.is_none() && stored_types.iter().all(|it| *it == Some(dtype));
        Ok(if is_all(DType::BF16) {
            GgufDType::Bf16
        } else if is_all(DType::F16) {
            GgufDType::F16
        } else {
            GgufDType::F32
        })
    }

    /// Without these, llama.cpp samples by defaults of its own.
    fn sampling(&self) -> Result<Metadata> {
        let generation = self.pretrained.generation()?;
        let mut keys = Metadata::default();
        keys.set_float("temp", generation.temperature);
        keys.set("top_k", &i32::try_from(generation.top_k).unwrap_or(0));
        keys.set_float("top_p", generation.top_p);
        keys.set_float("min_p", generation.min_p);
        keys.set_float("penalty_repeat", generation.repetition_penalty);
        // The penalty is on all of the text, and not on its last 64 tokens.
        keys.set("penalty_last_n", &-1_i32);
        Ok(keys)
    }
}

fn arch_of(model_name: &str, model_type: &str) -> Result<Arch> {
    if let Some((_, arch)) = FAMILIES.iter().find(|(name, _)| *name == model_type) {
        return Ok(*arch);
    }
    let names: Vec<&str> = FAMILIES.iter().map(|(name, _)| *name).collect();
    Err(cannot_export(model_name, &format!("its family is {model_type}, and hasten exports {}", names.join(", "))))
}

fn table_row(tensor: &GgufTensor, file_type: GgufDType) -> TensorInfo {
    let shape = tensor.shape();
    let dtype = if !tensor.is_large_matrix() {
        GgufDType::F32
    } else if file_type == GgufDType::Q8_0 && !shape[shape.len() - 1].is_multiple_of(Q8_BLOCK) {
        GgufDType::F16
    } else {
        file_type
    };
    TensorInfo { name: tensor.name.clone(), shape, dtype }
}

impl Gguf<'_> {
    /// The type of its matrices.
    pub fn dtype(&self) -> GgufDType {
        self.dtype
    }

    /// In bytes.
    pub fn size(&self) -> u64 {
        self.header.len() as u64 + self.table.iter().map(TensorInfo::padded_size).sum::<u64>()
    }

    /// How many matrices are in f16, because their rows are no whole number of Q8_0's blocks.
    pub fn num_unquantized(&self) -> usize {
        let is_left = |row: &&TensorInfo| self.dtype == GgufDType::Q8_0 && row.dtype == GgufDType::F16;
        self.table.iter().filter(is_left).count()
    }

    /// Writes all of the file.
    pub fn write(&self, file: &mut dyn Write) -> Result<()> {
        file.write_all(&self.header)?;
        for (tensor, row) in self.tensors.iter().zip(&self.table) {
            let values = tensor.load(&self.weights)?;
            if values.shape() != row.shape {
                bug!("{} was planned as {:?}, and is {:?}", row.name, row.shape, values.shape());
            }
            row.write_data(&values, file)?;
        }
        Ok(())
    }
}
