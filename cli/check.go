package cli

import (
	"errors"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

func (a *app) checkCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "check",
		Short: "Verify every checksum and index, and name what is damaged",
		Long: `Verify every page, checksum and index, and name what is damaged. The exit status
is 1 if anything is, and the last line says what to do about it. Without the
keys of an encrypted store, it verifies all but the encrypted values.`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			found, err := a.printDamage(cmd, checking, "checking", operator.Check)
			switch {
			case err != nil:
				return err
			case found.count > 0:
				return fmt.Errorf("found damage in %s; look into what is lost, then %s", human.Counted(found.count, "place"), found.remedy())
			}
			a.say(cmd, "The store is sound.")
			return errors.Join(a.warnOfUncheckedValues(cmd), a.warnOfGap(cmd))
		},
	}
}

// damageSummary sums up what a check or a repair found.
type damageSummary struct {
	count int
	// named counts the lost records whose keys are known.
	named int
	// irreparable means that a repair would refuse the file.
	irreparable bool
}

// remedy says how the damage is removed.
func (d damageSummary) remedy() string {
	if d.irreparable {
		return "restore a backup, since this damage cannot be repaired"
	}
	return "run purge --damaged"
}

func (a *app) purgeDamaged(cmd *cobra.Command, f *purgeFlags) error {
	if f.yes {
		return a.repair(cmd)
	}
	found, err := a.printDamage(cmd, checking, "checking", operator.Check)
	switch {
	case err != nil:
		return err
	case found.count == 0:
		a.say(cmd, "The store is sound, and there is nothing to remove.")
		return nil
	case found.irreparable:
		return fmt.Errorf("this command cannot remove that damage; %s", found.remedy())
	}
	a.say(cmd, "Would remove what is lost, and mend the rest. A lost record becomes unknown. "+
		"If its key is lost too, the store starts no work until that loss is accepted.")
	return f.unconfirmed()
}

func (a *app) repair(cmd *cobra.Command) error {
	removed, err := a.printDamage(cmd, repairing, "repairing", operator.Repair)
	if err != nil {
		return err
	}
	summary := fmt.Sprintf("Removed %s. The store is sound.", human.Counted(removed.count, "damaged item"))
	if removed.named > 0 {
		summary += " Each lost record that is named above is unknown, and waits for resolve."
	}
	a.say(cmd, summary)
	return a.warnOfGap(cmd)
}

type damageJSON struct {
	nameJSON
	What string `json:"what"`
	Lost bool   `json:"lost"`
}

// printDamage prints and counts what op yields.
func (a *app) printDamage(cmd *cobra.Command, need access, doing string, op operator.Op[operator.None, onceward.Damage]) (found damageSummary, err error) {
	err = stream(a, cmd, need, doing, op, operator.None{}, func(d onceward.Damage) error {
		found.count++
		found.irreparable = found.irreparable || d.Irreparable
		if d.Lost && d.Key != "" {
			found.named++
		}
		fate := "mendable: "
		if d.Lost {
			fate = "lost: "
		}
		report(a, cmd, damageJSON{nameObject(d.Scope, d.Key), d.What, d.Lost}, fate+d.String())
		return nil
	})
	return found, err
}
