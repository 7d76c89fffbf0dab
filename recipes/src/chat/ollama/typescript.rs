//! Tools as TypeScript's types, which is how gpt-oss is shown them.

/// What comes before and after the list.
pub(super) const OPEN: &str = "namespace functions {\n\n";
pub(super) const CLOSE: &str = "} // namespace functions";

/// The list, in Go's syntax. Ollama keeps no defaults, and gives the parameters in the order of their names.
pub(super) const TOOLS: &str = r#"{{ range .Tools }}// {{ .Function.Description }}
type {{ .Function.Name }} = {{ with .Function.Parameters }}{{ if .Properties }}(_: {
{{ $required := .Required }}{{ range $key, $it := .Properties }}{{ if .Description }}// {{ .Description }}
{{ end }}{{ $mark := "?" }}{{ range $required }}{{ if eq . $key }}{{ $mark = "" }}{{ end }}{{ end }}
{{- $key }}{{ $mark }}: {{ $type := toTypeScriptType $it }}{{ $items := "" }}
{{- with .Items }}{{ if eq (slice (json .) 0 1) "{" }}{{ $items = print (index . "type") }}{{ end }}{{ end }}
{{- if and .Enum (eq $type "string") }}{{ range $i, $_ := .Enum }}{{ if $i }} | {{ end }}{{ json . }}{{ end }}
{{- else if eq $items "string" }}string[]
{{- else if eq $items "number" "integer" }}number[]
{{- else if eq $items "boolean" }}boolean[]
{{- else if eq $type "Record<string, any>" }}object
{{- else }}{{ $type }}{{ end }},
{{ end }}}){{ else }}(){{ end }}{{ end }} => any;

{{ end }}"#;
