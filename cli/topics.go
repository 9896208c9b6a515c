package cli

import (
	_ "embed"

	"github.com/spf13/cobra"
)

var (
	//go:embed topics/stores.txt
	storesTopic string
	//go:embed topics/verdicts.txt
	verdictsTopic string
	//go:embed topics/exports.txt
	exportsTopic string
	//go:embed topics/json.txt
	jsonTopic string
	//go:embed topics/jobs.txt
	jobsTopic string
	//go:embed topics/upstream.txt
	upstreamTopic string
)

// helpTopics returns the pages of "onceward help TOPIC". To cobra, a topic is a command that cannot be run.
func helpTopics() []*cobra.Command {
	return []*cobra.Command{
		{Use: "stores", Short: "How commands reach a store, and pick its records", Long: storesTopic},
		{Use: "verdicts", Short: "What resolve accepts, and what retries then get", Long: verdictsTopic},
		{Use: "exports", Short: "How resolve searches a provider's export", Long: exportsTopic},
		{Use: "json", Short: "The members that --json prints", Long: jsonTopic},
		{Use: "jobs", Short: "Output, signals and verdicts of a command under run", Long: jobsTopic},
		{Use: "upstream", Short: "What the proxy and your service send each other", Long: upstreamTopic},
	}
}
