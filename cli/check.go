package cli

import (
	"cmp"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/operator"
)

func (a *app) checkCommand() *cobra.Command {
	return &cobra.Command{
		Use:   "check",
		Short: "Verify every checksum and index, and name what is damaged",
		Long: `Verify every page, checksum and index, and name what is damaged. The exit status
is 1 if anything is. In a file, purge --damaged removes what is lost, and mends
the rest.`,
		RunE: func(cmd *cobra.Command, _ []string) error {
			found, err := a.printDamage(cmd, checking, "checking", operator.Check)
			switch {
			case err != nil:
				return err
			case found > 0:
				return fmt.Errorf("found damage in %s; look into what is lost, then %s", counted(found, "place"), a.remedy(cmd))
			}
			return a.say(cmd, "The store is sound.")
		},
	}
}

// remedy says how damage is removed from the store that cmd has just reached.
func (a *app) remedy(cmd *cobra.Command) string {
	if db, _ := a.database(cmd); server.MatchString(db) {
		return "delete those rows in SQL, as docs/postgres.md shows"
	}
	return "run purge --damaged"
}

func (a *app) purgeDamaged(cmd *cobra.Command, f *purgeFlags) error {
	if f.yes {
		removed, err := a.printDamage(cmd, repairing, "repairing", operator.Repair)
		if err != nil {
			return err
		}
		return a.say(cmd, fmt.Sprintf("Removed %s. The store is sound.", counted(removed, "damaged item")))
	}
	found, err := a.printDamage(cmd, checking, "checking", operator.Check)
	switch {
	case err != nil:
		return err
	case found == 0:
		return a.say(cmd, "The store is sound, and there is nothing to remove.")
	}
	return cmp.Or(a.say(cmd, "Would remove what is lost, and mend the rest. A retry of a lost record would run the work again."), f.unconfirmed())
}

type damageJSON struct {
	nameJSON
	What string `json:"what"`
	Lost bool   `json:"lost"`
}

// printDamage prints and counts what op yields.
func (a *app) printDamage(cmd *cobra.Command, need access, doing string, op operator.Op[operator.None, onceward.Damage]) (n int, err error) {
	p := a.printer(cmd)
	err = stream(a, cmd, need, doing, op, operator.None{}, func(d onceward.Damage) error {
		n++
		fate := "mendable: "
		if d.Lost {
			fate = "lost: "
		}
		return cmp.Or(emit(p, damageJSON{nameObject(d.Scope, d.Key), d.What, d.Lost}, fate+d.String()), p.flush())
	})
	return n, err
}
