package cli

import (
	"log/slog"
	"os"
	"regexp"
	"strconv"
	"strings"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"

	"github.com/onceward/onceward/internal/human"
)

const variablePrefix = "ONCEWARD_"

// variableFor returns the variable that stands for a flag: ONCEWARD_AUTH_URL for --auth-url.
func variableFor(flag string) string {
	return variablePrefix + strings.ToUpper(strings.ReplaceAll(flag, "-", "_"))
}

// flagsFromEnvironment is the Args of a command that takes none, and whose flags may come from
// variables. It is there because required flags are checked straight after the arguments.
func flagsFromEnvironment(cmd *cobra.Command, args []string) error {
	if err := noArguments(cmd, args); err != nil {
		return err
	}
	for _, flag := range settableFlags(cmd) {
		if err := setFromEnvironment(flag); err != nil {
			return err
		}
	}
	return nil
}

// settableFlags leaves out --db and --key-file, which every command reads from their variables, and the flags of
// a program that mounts these commands.
func settableFlags(cmd *cobra.Command) []*pflag.Flag {
	flags := []*pflag.Flag{cmd.Flag("json")}
	cmd.LocalFlags().VisitAll(func(flag *pflag.Flag) {
		if flag.Name != "help" {
			flags = append(flags, flag)
		}
	})
	return flags
}

var booleans = map[string]bool{"true": true, "1": true, "yes": true, "on": true, "false": false, "0": false, "no": false, "off": false}

// setFromEnvironment leaves the value out of its errors, since a URL may hold a password.
func setFromEnvironment(flag *pflag.Flag) error {
	name := variableFor(flag.Name)
	value, set := os.LookupEnv(name)
	if !set || flag.Changed {
		return nil
	}
	switch {
	case value == "":
		// A template's missing value must not turn a feature off.
		return usagef("%s is empty; give it a value, or unset it", name)
	case human.Stray(value) != "":
		return usagef("%s %s; correct it", name, human.Stray(value))
	case human.Unexpanded(value):
		return usagef("%s is a variable that no shell has expanded; correct it", name)
	}
	if flag.Value.Type() == "bool" {
		on, ok := booleans[strings.ToLower(value)]
		if !ok {
			return usagef("%s is neither true nor false", name)
		}
		value = strconv.FormatBool(on)
	}
	if err := flag.Value.Set(value); err != nil {
		return usagef("%s: %w", name, err)
	}
	flag.Changed = true
	return nil
}

// otherVariable matches the variables that are no flag's and no mistake: those of run, and those
// that Kubernetes sets for a service whose name starts with onceward.
var otherVariable = regexp.MustCompile(`^ONCEWARD_(DB|KEY_FILE|OPERATION_ID|ATTEMPT|SCOPE|KEY|(\w+_)?(SERVICE_HOST|PORT)(_\w+)?)$`)

// warnOfUnknownVariables is for a misspelt name, which leaves a default in force.
func warnOfUnknownVariables(cmd *cobra.Command, log *slog.Logger) {
	known := map[string]bool{}
	for _, flag := range settableFlags(cmd) {
		known[variableFor(flag.Name)] = true
	}
	for _, entry := range os.Environ() {
		name, _, _ := strings.Cut(entry, "=")
		if strings.HasPrefix(strings.ToUpper(name), variablePrefix) && !known[name] && !otherVariable.MatchString(name) {
			log.Warn("onceward: a variable stands for no flag of the proxy, and is ignored; check its spelling", "variable", name)
		}
	}
}
