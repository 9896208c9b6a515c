package console

import (
	"errors"
	"io"
	"mime/multipart"
	"net/http"
	"net/url"

	"github.com/onceward/onceward"
	"github.com/onceward/onceward/internal/human"
	"github.com/onceward/onceward/internal/operator"
)

const (
	// maxUploadBytes bounds an export, which is searched as it arrives and never stored.
	maxUploadBytes = 4 << 30
	// maxFieldBytes bounds all the other fields together.
	maxFieldBytes = operator.MaxBodyBytes + 1<<20
)

// upload is a form that may have files. Only the fields "exported" and "end" may follow the first
// of them. The last is "end", because a form that is cut short between two parts reads as whole.
type upload struct {
	request *http.Request
	parts   *multipart.Reader
	fields  url.Values
	// file is the part at which reading has stopped, or nil at the end.
	file       *multipart.Part
	fieldBytes int64
}

func newUpload(w http.ResponseWriter, r *http.Request) *upload {
	r.Body = http.MaxBytesReader(w, r.Body, maxUploadBytes)
	return &upload{request: r, fields: url.Values{}}
}

// drain reads what is left, because a browser shows no answer that comes while it is sending.
func (u *upload) drain() { _, _ = io.Copy(io.Discard, u.request.Body) }

// readFields reads up to the next file.
func (u *upload) readFields() (err error) {
	if u.parts == nil {
		if u.parts, err = u.request.MultipartReader(); err != nil {
			return badInput("the form cannot be read: %v", err)
		}
	}
	late := u.file != nil
	for u.file = nil; ; {
		part, err := u.parts.NextPart()
		if errors.Is(err, io.EOF) && u.fields.Has("end") {
			return nil
		}
		if err != nil {
			return badInput("the form did not arrive whole; send it again")
		}
		if part.FileName() != "" {
			u.file = part
			return nil
		}
		value, err := io.ReadAll(io.LimitReader(part, maxFieldBytes-u.fieldBytes+1))
		u.fieldBytes += int64(len(value) + len(part.FormName()) + 1)
		switch {
		case err != nil:
			return badInput("the form cannot be read: %v", err)
		case u.fieldBytes > maxFieldBytes:
			return badInput("the form's fields are over the limit of %s", human.Size(maxFieldBytes))
		case late && part.FormName() != "exported" && part.FormName() != "end":
			return badInput("the field %q must come before the export", part.FormName())
		}
		u.fields.Add(part.FormName(), string(value))
	}
}

// exportForm is the fields that describe a provider's export.
type exportForm struct {
	// Pick is "found", "absent", or empty if there is no export.
	Pick, Children, ExportedAt string
	NoChildren, AllowNoneFound bool
}

func exportFormOf(fields url.Values) exportForm {
	return exportForm{fields.Get("pick"), fields.Get("children"), fields.Get("exported"), fields.Has("no_children"), fields.Has("none_found")}
}

// exclusions reads the rest of the upload. It returns an exclusion for each row, and how many of them the export has.
func (f *exportForm) exclusions(u *upload, rows []row, verdict onceward.State) (_ []operator.Exclusion, found int, err error) {
	export := operator.Export{Absent: f.Pick == "absent", Children: typedLines(f.Children), NoChildren: f.NoChildren, AllowNoneFound: f.AllowNoneFound}
	switch {
	case f.Pick == "" && u.file == nil:
		return make([]operator.Exclusion, len(rows)), 0, nil
	case f.Pick != "absent" && f.Pick != "found":
		return nil, 0, badInput("an export came with a verdict on all the records; choose what it should pick, or send the form without it")
	case u.file == nil:
		return nil, 0, badInput("choose the export's file")
	case export.NoChildren && len(export.Children) > 0:
		return nil, 0, badInput("give either “Child names” or “No child IDs”")
	}
	if err := export.Check(verdict, fieldTerms); err != nil {
		return nil, 0, err
	}
	sought := make([]operator.Sought, len(rows))
	for i := range rows {
		sought[i] = rows[i].Sought
	}
	search, err := export.Search(sought)
	if err != nil {
		return nil, 0, badInput("%v", err)
	}
	for u.file != nil {
		if err := search.Read(u.file); errors.As(err, new(*http.MaxBytesError)) {
			return nil, 0, badInput("the export is over the limit of %s; use “onceward resolve”, which has none", human.Size(maxUploadBytes))
		} else if err != nil {
			return nil, 0, badInput("the export %s: %v", human.Word(u.file.FileName()), err)
		}
		if err := u.readFields(); err != nil {
			return nil, 0, err
		}
	}

	f.ExportedAt = u.fields.Get("exported")
	exportedAt, err := typedTime("Exported at", f.ExportedAt)
	if err != nil {
		return nil, 0, err
	}
	if export.Absent && exportedAt.IsZero() {
		return nil, 0, badInput("fill in “Exported at”, because the export says nothing of work that came after it")
	}
	exclusions, found, err := search.Exclusions(exportedAt, fieldTerms)
	if err != nil {
		return nil, 0, badInput("%v", err)
	}
	return exclusions, found, nil
}
