//! Where a family's published files differ from its modules: in names, in how experts are stored, and by tensors that
//! training never uses.

/// The default is for files that have each parameter under its own name, and nothing else.
#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct CheckpointLayout {
    /// Parts of stored names, each with what the modules have in its place.
    pub(crate) renames: Vec<(&'static str, &'static str)>,
    /// For files that may hold each expert apart, its gate, up and down layers.
    pub(crate) expert_layers: Option<[&'static str; 3]>,
    /// Whether the files also hold a vision or audio tower, which is everything outside the text model.
    pub(crate) has_towers: bool,
    /// Parts of the names of other tensors that are never used.
    pub(crate) unused: Vec<String>,
}

/// What a stored tensor is to the model.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Parameter(String),
    /// One expert's matrix, or with `gate_up_proj` one of its two halves, in a parameter that stacks them all.
    ExpertPart {
        parameter: String,
        expert: usize,
        part: usize,
    },
    /// It is not loaded, and is saved as it was.
    Carried,
}

impl CheckpointLayout {
    /// What the model's modules call a tensor of its files or of an adapter's.
    pub(crate) fn module_name(&self, stored_name: &str) -> String {
        let mut name = stored_name.to_owned();
        for (stored, in_modules) in &self.renames {
            name = name.replacen(stored, in_modules, 1);
        }
        // transformers can load some wrapped text models alone, and an adapter may be from that.
        if self.has_towers
            && ["model.layers.", "model.embed_tokens.", "model.norm."].iter().any(|start| name.starts_with(start))
        {
            name = name.replacen("model.", "model.language_model.", 1);
        }
        name
    }

    pub(crate) fn role_of(&self, stored_name: &str) -> Role {
        let name = self.module_name(stored_name);
        let is_in_tower =
            self.has_towers && !name.starts_with("model.language_model.") && !name.starts_with("lm_head.");
        if is_in_tower || self.unused.iter().any(|part| name.contains(part)) {
            return Role::Carried;
        }
        self.expert_part(&name).unwrap_or(Role::Parameter(name))
    }

    fn expert_part(&self, name: &str) -> Option<Role> {
        let (module, rest) = name.split_once(".experts.")?;
        let (expert, layer) = rest.strip_suffix(".weight")?.split_once('.')?;
        let (stack, part) = match self.expert_layers?.iter().position(|known| *known == layer)? {
            half @ (0 | 1) => ("gate_up_proj", half),
            _ => ("down_proj", 0),
        };
        Some(Role::ExpertPart { parameter: format!("{module}.experts.{stack}"), expert: expert.parse().ok()?, part })
    }
}
