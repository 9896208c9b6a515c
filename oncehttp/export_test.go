package oncehttp

func (p *Profile) Recognize(status int, body []byte) Code { return p.recognize(status, body) }
